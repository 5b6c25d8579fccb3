#pragma once

#include "hlo/movement.h"

// Ops that combine many elements: reductions, windows, contractions, sorts and loops.
namespace systole::hlo {

// Combines one element of each input with another of each. It may not use outer values.
using Reducer = std::function<Values(const Values& left, const Values& right)>;

// The shape that reducing `dims` of `x` leaves.
Dims reduced_dims(const Value& x, const Dims& dims, bool keepdim);
Values reduce(const Values& inputs, const Values& initial, const Dims& dims,
              const Reducer& reducer);
Value reduce(const Value& x, const Operand& initial, const Dims& dims, const Combiner& combine,
             bool keepdim = false);
// An empty `dims` reduces nothing.
Value sum(const Value& x, const Dims& dims, bool keepdim = false);
Value prod(const Value& x, const Dims& dims, bool keepdim = false);
Value amax(const Value& x, const Dims& dims, bool keepdim = false);
Value amin(const Value& x, const Dims& dims, bool keepdim = false);
Value any(const Value& x);

// One entry for each dimension; an empty list means the default.
struct Window {
  Dims sizes;
  Dims strides = {};
  Dims low = {};
  Dims high = {};
  Dims dilations = {};
  Dims input_dilations = {};

  // Fills in the defaults, and returns the shape that sliding over `dims` gives.
  Dims resolve(const Dims& dims);
};

Values reduce_window(const Values& inputs, const Values& initial, Window window,
                     const Reducer& reducer);
// The running combination of the elements along `dim`, each included.
Value scan(const Value& x, const Operand& initial, int64_t dim, const Combiner& combine);

struct Contraction {
  Dims left;
  Dims right;
  Dims left_batch = {};
  Dims right_batch = {};
};

// The result, of `dtype`, is [batch..., the rest of a..., the rest of b...].
Value dot_general(const Value& a, const Value& b, const Contraction& contraction, DType dtype);

// Into how many groups the input's features, or its batch, are split. Each group meets its own
// share of the kernel's output features.
struct Groups {
  int64_t features = 1;
  int64_t batch = 1;
};

// [batch, space..., in] x [space..., in, out] -> [batch, space..., out], of `dtype`. The window
// covers the spatial dimensions only, and takes its sizes from the kernel. Negative edges crop.
Value convolve(const Value& x, const Value& kernel, Window window, Groups groups, DType dtype);
// A list for [batch, space..., channel].
Dims around(int64_t first, const Dims& middle, int64_t last);
// Such an image with the zeros that a resolved window puts around and between its elements.
Value padded_for(const Window& window, const Value& image);

// Stable, in the rising order of the first input, which has no NaN.
Values sort(const Values& inputs, int64_t dim);

// The `k` largest along the last dimension, in descending order, and their i32 indices. Floats are
// ordered by their bits.
Values top_k(const Value& x, int64_t k);

// Both functions may use outer values.
Values while_loop(const Values& state, const std::function<Value(const Values&)>& condition,
                  const RegionBody& body);
// Runs `body(i, state)` for i in [0, count), where i is an i32 scalar.
Values for_loop(int64_t count, Values state,
                const std::function<Values(const Value&, const Values&)>& body);

}  // namespace systole::hlo

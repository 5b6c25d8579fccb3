#pragma once

#include "hlo/elementwise.h"

// Ops that move elements without computing. Dimensions here are never negative.
namespace systole::hlo {

Value reshape(const Value& x, const Dims& dims);
Value flatten(const Value& x);
Value unsqueeze(const Value& x, int64_t dim);
Value squeeze(const Value& x, int64_t dim);
// Dimension i of the result is dimension permutation[i] of `x`.
Value transpose(const Value& x, const Dims& permutation);
Value move_dim(const Value& x, int64_t from, int64_t to);
// Dimension i of `x` becomes dimension mapping[i] of the result.
Value broadcast_in_dim(const Value& x, const Dims& dims, const Dims& mapping);
Value broadcast_to(const Value& x, const Dims& dims);
Value slice(const Value& x, const Dims& starts, const Dims& limits, const Dims& steps);
// The elements of `x` from its origin up to `sizes`.
Value cropped(const Value& x, const Dims& sizes);
Value narrow(const Value& x, int64_t dim, int64_t start, int64_t length, int64_t step = 1);
// `starts` holds an integer scalar for each dimension. They are clamped so that the window fits.
Value dynamic_slice(const Value& x, const Values& starts, const Dims& sizes);
Value dynamic_update_slice(const Value& x, const Value& update, const Values& starts);
// `dynamic_slice` along just one dimension, from an i32 `start`.
Value dynamic_narrow(const Value& x, int64_t dim, const Value& start, int64_t length);
Value concatenate(const Values& parts, int64_t dim);
Value stack(const Values& parts, int64_t dim);
// Negative edges crop. `interior` puts that many fills between neighbours.
Value pad(const Value& x, const Operand& fill, const Dims& low, const Dims& high,
          Dims interior = {});
Value pad_dim(const Value& x, const Operand& fill, int64_t dim, int64_t low, int64_t high,
              int64_t interior = 0);
Value reverse(const Value& x, const Dims& dims);

// Which elements a gather or scatter addresses. `indices` has the shape [positions..., k], and each
// of its rows holds coordinates along the k `indexed` dimensions of the operand. The operand's
// `batch` dimensions run in step with the positions' `index_batch` dimensions. The operand's other
// dimensions are taken whole, and follow the positions: [positions..., others...].
struct Addressing {
  Dims indexed;
  Dims batch = {};
  Dims index_batch = {};
  // A promise that no element is addressed twice, which lets a scatter write them all at once.
  bool is_unique = false;
};

using Combiner = std::function<Value(const Value& old, const Value& update)>;

// Coordinates out of range are clamped by gather and skipped by scatter.
Value gather(const Value& x, const Value& indices, const Addressing& addressing);
// Without a combiner, an update replaces the element.
Value scatter(const Value& x, const Value& indices, const Value& updates,
              const Addressing& addressing, const Combiner& combine = {});

}  // namespace systole::hlo

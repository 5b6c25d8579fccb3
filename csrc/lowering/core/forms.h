#pragma once

#include "lowering/core/context.h"

namespace systole::lowering {

struct Sliding;

// The computations whose best form depends on the target. This class has the plain StableHLO for
// each, and a target overrides what it runs badly.
class Forms {
 public:
  virtual ~Forms() = default;

  // `x`, with the hint to compute it once, into memory, and not again inside each op that uses it.
  virtual Value materialized(const Value& x) const { return x; }
  // `x`, made by elementwise ops on arrays of one shape, with the hint to compute it in one loop.
  virtual Value in_one_loop(const Value& x) const { return x; }

  // `hlo::sum`, for where speed matters. Not for use inside a reducer.
  virtual Value sum(const Value& x, const Dims& dims, bool keepdim) const {
    return hlo::sum(x, dims, keepdim);
  }
  // The maximum along `dim`, which is kept. It may ignore a NaN, which `exp` passes on anyway.
  virtual Value softmax_shift(const Value& x, int64_t dim) const { return amax(x, {dim}, true); }

  // Reduces each window. The padding holds the initial values.
  virtual Values reduce_windows(Values inputs, const Values& initial, const Sliding& sliding,
                                const Reducer& reducer) const;
  // `scatter` along `dims`.
  virtual Value put_slices(const Value& x, const Value& coordinates, const Value& updates,
                           const Dims& dims, const Combiner& combine) const {
    return scatter(x, coordinates, updates, {dims}, combine);
  }

  // The dtype, of the same size, that a storage of so many bytes turns into when a part is written.
  virtual DType dtype_for_partial_write(DType dtype, int64_t /*bytes*/) const { return dtype; }
};

inline const Forms& forms() { return Context::current().forms; }

// Short names for those that formulas use most.
inline Value materialized(const Value& x) { return forms().materialized(x); }
inline Value fast_sum(const Value& x, const Dims& dims, bool keepdim = false) {
  return forms().sum(x, dims, keepdim);
}

}  // namespace systole::lowering

#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// The source of an op's random numbers. Each element's bits depend only on the key and on the
// element's index, so they are the same in every mode and on every target.
struct RandomKey {
  // The call's own key. Using it advances the generator.
  static RandomKey of_call();

  // An independent key for each value of `stream`, a number or an integer scalar.
  RandomKey fork(const Operand& stream) const;
  // Two independent arrays of u32.
  std::array<Value, 2> bits(const Dims& dims) const;
  // In [0, 1), as multiples of the dtype's spacing just under 1. `dtype` is a float.
  Value uniform(const Dims& dims, DType dtype) const;
  // Dropout's mask, which is true with probability `p`, to the nearest 1 in 65,536.
  Value dropped(const Dims& dims, const Operand& p) const;
  // The same, for the elements with these u32 indices: along the last dimension but one, and
  // row-major among the others.
  Value dropped_at(const Value& row, const Value& place, const Operand& p) const;
  // In (0, 1), for logarithms and inverse distribution functions. `dtype` is f32 or f64.
  Value open_uniform(const Dims& dims, DType dtype) const;
  Value normal(const Dims& dims, DType dtype) const;

  Value low, high;
};

}  // namespace systole::lowering

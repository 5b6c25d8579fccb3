#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// The source of an op's random numbers. Each element's bits depend only on the key and on the
// element's row-major index, so they are the same in every mode and on every target.
struct RandomKey {
  // The call's own key. Using it advances the generator.
  static RandomKey of_call();

  // An independent key for each value of `stream`, a number or an integer scalar.
  RandomKey fork(const Operand& stream) const;
  // Two independent arrays of u32.
  std::array<Value, 2> bits(const Dims& dims) const;
  // In [0, 1), as multiples of the dtype's spacing just under 1. `dtype` is a float.
  Value uniform(const Dims& dims, DType dtype) const;
  // The same, for the elements with these row-major indices, which are u32 or u64.
  Value uniform_at(const Value& index, DType dtype) const;
  // In (0, 1), for logarithms and inverse distribution functions. `dtype` is f32 or f64.
  Value open_uniform(const Dims& dims, DType dtype) const;
  Value normal(const Dims& dims, DType dtype) const;

  Value low, high;
};

}  // namespace systole::lowering

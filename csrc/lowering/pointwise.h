#pragma once

#include "lowering/lowering.h"

// Adaptors from a formula on wide floats to the lowering of an elementwise op.
namespace systole::lowering {

// Integers become the default dtype, as in `exp`.
template <auto Formula>
Value promoting(const Tensor& self) {
  const DType result = inexact(self.dtype());
  return Formula(widen(self, result)).to(result);
}

// Only floats are accepted, as in `gelu`.
template <auto Formula>
Value floating(const Tensor& self) {
  return Formula(widen(self)).to(common_float({self}));
}

// The gradient of an op, given the formula of its slope at `at`: its input or its output.
template <auto Slope, bool kComplexToo = false>
Value chain_rule(const Tensor& grad, const Tensor& at) {
  const DType result = result_type({grad, at});
  require(is_float(result) || (kComplexToo && is_complex(result)), "not implemented for ", result);
  return (widen(grad, result) * conj(Slope(widen(at, result)))).to(result);
}

}  // namespace systole::lowering

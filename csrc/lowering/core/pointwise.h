#pragma once

#include "lowering/core/lowering.h"

// Adaptors from a formula on wide floats to the lowering of an elementwise op.
namespace systole::lowering {

// The inexact dtypes that PyTorch has a kernel for: all, the real ones, or float32 and float64.
enum class Domain : uint8_t { complex, real, wide };

// `dtype`, which must lie in the domain.
inline DType within(Domain domain, DType dtype) {
  require(is_complex(dtype)
              ? domain == Domain::complex
              : is_float(dtype) && item_size(dtype) >= (domain == Domain::wide ? 4 : 2),
          "not implemented for ", dtype);
  return dtype;
}

// For a function with a branch cut on the real axis, where XLA takes -0i for +0i.
template <auto Formula>
Value mirrored(const Value& z) {
  if (!is_complex(z.dtype())) return Formula(z);
  const Value above = Formula(complex(real(z), abs(imag(z))));
  return select(sign_bit(imag(z)), conj(above), above);
}

// Integers become the default dtype, as in `exp`.
template <auto Formula, Domain kDomain = Domain::complex>
Value promoting(const Tensor& self) {
  const DType result = within(kDomain, inexact(self.dtype()));
  return Formula(widen(self, result)).to(result);
}

template <auto Formula, Domain kDomain = Domain::real>
Value promoting_pair(const Tensor& self, const Tensor& other) {
  const DType result = within(kDomain, inexact(result_type({self, other})));
  const Dims dims = broadcast_dims(self.dims(), other.dims());
  return Formula(broadcast_to(widen(self, result), dims), broadcast_to(widen(other, result), dims))
      .to(result);
}

// Integers are refused, as in `gelu`.
template <auto Formula, Domain kDomain = Domain::real>
Value floating(const Tensor& self) {
  return Formula(widen(self)).to(within(kDomain, self.dtype()));
}

template <auto Formula, Domain kDomain = Domain::real>
Value floating_pair(const Tensor& self, const Tensor& other) {
  within(kDomain, result_type({self, other}));
  return promoting_pair<Formula, kDomain>(self, other);
}

// The gradient of an op, given the formula of its slope at `at`: its input or its output.
template <auto Slope, Domain kDomain = Domain::real>
Value chain_rule(const Tensor& grad, const Tensor& at) {
  const DType result = within(kDomain, result_type({grad, at}));
  return (widen(grad, result) * conj(Slope(widen(at, result)))).to(result);
}

}  // namespace systole::lowering

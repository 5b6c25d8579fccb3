// Circular and hyperbolic functions, and the two forms of a complex number.
#include <numbers>

#include "lowering/core/forms.h"
#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"
#include "lowering/pointwise/floats.h"

namespace systole::lowering {
namespace {

using std::numbers::pi;

Value tan(const Value& x) { return unary(Opcode::tan, x); }
Value asin(const Value& x) { return unary(Opcode::asin, x); }
Value acos(const Value& x) { return unary(Opcode::acos, x); }
Value atan(const Value& x) { return unary(Opcode::atan, x); }
Value acosh(const Value& x) { return unary(Opcode::acosh, x); }
Value atanh(const Value& x) { return unary(Opcode::atanh, x); }

// Its branch cuts are on the imaginary axis.
Value asinh(const Value& z) {
  const Value w = unary(Opcode::asinh, z);
  return is_complex(z.dtype()) ? complex(copysign(real(w), real(z)), imag(w)) : w;
}

// exp(x) / 2, which is finite a little further than exp(x) is.
Value half_exp(const Value& x) {
  const Value large = x > 2;
  return exp(select(large, x - 1, x)) * select(large, scalar(x.dtype(), std::numbers::e / 2), 0.5);
}

Value real_cosh(const Value& x) {
  const Value half = half_exp(abs(x));
  return half + 0.25 / half;
}

Value real_sinh(const Value& x) {
  const Value half = half_exp(abs(x)), less_one = expm1(abs(x));
  return copysign(
      select(abs(x) < 1, 0.5 * (less_one + less_one / (less_one + 1)), half - 0.25 / half), x);
}

// A zero factor wins over an infinite one, so that the axes map to the axes.
Value times(const Value& a, const Value& b) {
  return select((a == 0) | (b == 0), copysign(zeros_like(a), a) * copysign(zeros_like(b), b),
                a * b);
}

Value sinh(const Value& z) {
  if (!is_complex(z.dtype())) return real_sinh(z);
  return complex(times(real_sinh(real(z)), cos(imag(z))), times(real_cosh(real(z)), sin(imag(z))));
}

Value cosh(const Value& z) {
  if (!is_complex(z.dtype())) return real_cosh(z);
  return complex(times(real_cosh(real(z)), cos(imag(z))), times(real_sinh(real(z)), sin(imag(z))));
}

// XLA's own lose a small imaginary part.
Value times_i(const Value& z) { return complex(-imag(z), real(z)); }
// XLA takes a real sine for cheap, and would repeat it for each element that it is broadcast to.
Value sine(const Value& z) {
  return is_complex(z.dtype()) ? -times_i(sinh(times_i(z))) : materialized(sin(z));
}
Value cosine(const Value& z) {
  return is_complex(z.dtype()) ? cosh(times_i(z)) : materialized(cos(z));
}
Value sinc(const Value& x) { return select(x == 0, 1, sine(pi * x) / (pi * x)); }
Value arctangent(const Value& y, const Value& x) { return atan2(y, x); }

Value hypot(const Value& a, const Value& b) {
  const Value larger = maximum(abs(a), abs(b)), ratio = minimum(abs(a), abs(b)) / larger;
  return select(is_inf(a) | is_inf(b), kInfinity,
                select(larger == 0, 0, larger * sqrt(1 + ratio * ratio)));
}

Value angle(const Tensor& self) {
  if (is_complex(self.dtype())) return atan2(imag(self), real(self));
  const Value x = self.to(within(Domain::real, inexact(self.dtype())));
  return select(is_nan(x), x, select(x < 0, pi, zeros_like(x)));
}

Value from_parts(const Tensor& real, const Tensor& imag) {
  const DType result = complex_type(common_float({real, imag}));
  require(destination_dtype(result) == result, "the result must be of ", result);
  return complex(real, imag);
}

Value polar(const Tensor& size, const Tensor& angle) {
  return from_parts(size * cos(angle), size * sin(angle));
}

Value conjugate(const Tensor& self) { return conj(self); }

const PointwiseLowerings lowerings{
    {"sin", promoting<sine>},
    {"cos", promoting<cosine>},
    {"tan", promoting<tan>},
    {"asin", promoting<mirrored<asin>>},
    {"acos", promoting<mirrored<acos>>},
    {"atan", promoting<atan>},
    {"sinh", promoting<sinh>},
    {"cosh", promoting<cosh>},
    {"asinh", promoting<asinh>},
    {"acosh", promoting<mirrored<acosh>>},
    {"atanh", promoting<atanh>},
    {"sinc", promoting<sinc>},
    {"atan2", promoting_pair<arctangent>},
    {"hypot", floating_pair<hypot>},
    {"angle", angle},
    {"complex", from_parts},
    {"polar", polar},
    {"_conj_physical", ordered<like_first, conjugate>},
    {"conj_physical.out", conjugate},
};

}  // namespace
}  // namespace systole::lowering

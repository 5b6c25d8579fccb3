// Elementary functions of one tensor.
#include <cmath>
#include <numbers>

#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"
#include "lowering/pointwise/floats.h"

namespace systole::lowering {
namespace {

using std::numbers::ln2;

// Integers are round already.
template <auto Formula>
Value rounding(const Tensor& self) {
  return is_integer(self.dtype()) ? Value(self) : floating<Formula>(self);
}

Value signum(const Tensor& self) {
  require(!is_complex(self.dtype()), "complex numbers have no sign");
  if (!is_float(self.dtype())) return sign(self);
  return (self > 0).to(self.dtype()) - (self < 0).to(self.dtype());
}

Value sgn(const Tensor& self) {
  if (!is_complex(self.dtype())) return signum(self);
  const Value size = abs(self);
  return select(size == 0, 0, complex(real(self) / size, imag(self) / size));
}

Value absolute(const Tensor& self) {
  require(self.dtype() != pred, "not defined for bool");
  return abs(self);
}

Value reciprocal(const Value& x) { return 1 / x; }
Value frac(const Value& x) { return x - trunc(x); }

Value round_decimals(const Tensor& self, const Tensor& decimals) {
  const Value x = widen(self);
  const Value scale = on_host({decimals}, x.dtype(),
                              [](auto numbers) { return std::pow(10, std::abs(numbers[0])); });
  return select(decimals.to(f32) < 0, round_even(x / scale) * scale, round_even(x * scale) / scale)
      .to(within(Domain::real, self.dtype()));
}

Value exp2(const Value& x) {
  if (is_complex(x.dtype())) return exp(complex(real(x) * ln2, imag(x) * ln2));
  const Value whole = select(is_finite(x), round_even(x), 0);
  return ldexp(exp((x - whole) * ln2), whole);
}

// A power of the base has a whole logarithm, which callers go on to round down.
template <int kBase>
Value logarithm(const Value& x) {
  const Value natural = log(x);
  const double unit = std::log(kBase);
  if (is_complex(x.dtype())) return complex(real(natural) / unit, imag(natural) / unit);
  const Value y = natural / unit, whole = round_even(y);
  return select(x == (kBase == 2 ? ldexp(full_like(x, 1), whole) : power(kBase, whole)), whole, y);
}

Value logit(const Tensor& self, const Tensor& eps) {
  const DType result = within(Domain::real, inexact(self.dtype()));
  Value x = widen(self, result);
  if (eps.defined()) {
    const Value low = eps.to(x.dtype());
    x = select(low < 0, x, select(x < low, low, minimum(x, 1 - low)));
  }
  return log(x / (1 - x)).to(result);
}

Value logit_backward(const Tensor& grad, const Tensor& self, const Tensor& eps) {
  const DType result = within(Domain::real, result_type({grad, self}));
  const Value x = widen(self, result);
  const Value given = eps.defined() ? eps.to(x.dtype()) : scalar(x.dtype(), -1);
  const Value low = maximum(given, 0), outside = select(given < 0, kNaN, zeros_like(given));
  return select((x < low) | (x > 1 - low), outside, widen(grad, result) / (x * (1 - x))).to(result);
}

const PointwiseLowerings lowerings{
    {"neg", [](const Tensor& self) { return -self; }},
    {"abs", absolute},
    {"sign", signum},
    {"sgn", sgn},
    {"floor", rounding<hlo::floor>},
    {"ceil", rounding<hlo::ceil>},
    {"trunc", rounding<hlo::trunc>},
    {"round", rounding<round_even>},
    {"round.decimals", ordered<as_unary, round_decimals>},
    {"frac", floating<frac>},
    {"reciprocal", promoting<reciprocal>},
    {"sqrt", promoting<mirrored<hlo::sqrt>>},
    {"rsqrt", promoting<mirrored<rsqrt>>},
    {"exp", promoting<hlo::exp>},
    {"exp2", promoting<exp2>},
    {"expm1", promoting<hlo::expm1>},
    {"log", promoting<hlo::log>},
    {"log1p", promoting<hlo::log1p>},
    {"log2", promoting<logarithm<2>>},
    {"log10", promoting<logarithm<10>>},
    {"logit", ordered<as_unary, logit>},
    {"logit_backward", logit_backward},
};

}  // namespace
}  // namespace systole::lowering

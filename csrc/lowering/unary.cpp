// Elementary functions of one tensor.
#include <numbers>

#include "lowering/pointwise.h"

namespace systole::lowering {
namespace {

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
Value log2(const Value& x) { return log(x) / std::numbers::ln2; }
Value log10(const Value& x) { return log(x) / std::numbers::ln10; }

const PointwiseLowerings lowerings{
    {"neg", [](const Tensor& self) { return -self; }},
    {"abs", absolute},
    {"sign", signum},
    {"sgn", sgn},
    {"floor", rounding<hlo::floor>},
    {"ceil", rounding<hlo::ceil>},
    {"trunc", rounding<hlo::trunc>},
    {"round", rounding<round_even>},
    {"reciprocal", promoting<reciprocal>},
    {"sqrt", promoting<hlo::sqrt>},
    {"rsqrt", promoting<rsqrt>},
    {"exp", promoting<hlo::exp>},
    {"expm1", promoting<hlo::expm1>},
    {"log", promoting<hlo::log>},
    {"log1p", promoting<hlo::log1p>},
    {"log2", promoting<log2>},
    {"log10", promoting<log10>},
    {"sin", promoting<hlo::sin>},
    {"cos", promoting<hlo::cos>},
    {"erf", promoting<hlo::erf>},
};

}  // namespace
}  // namespace systole::lowering

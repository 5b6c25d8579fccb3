// Activation functions and their gradients.
#include <numbers>

#include "lowering/pointwise.h"

namespace systole::lowering {
namespace {

using std::numbers::inv_sqrtpi, std::numbers::sqrt2;

Value relu(const Tensor& self) {
  require(self.dtype() != pred, "not defined for bool");
  return maximum(self, 0);
}

Value threshold(const Tensor& self, const Coefficient& limit, const Coefficient& value) {
  require(self.dtype() != pred, "not defined for bool");
  return select(widen(self) <= limit.to(opmath(self.dtype())), value.checked_to(self.dtype()),
                self);
}

Value threshold_backward(const Tensor& grad, const Tensor& self, const Coefficient& limit) {
  const DType result = result_type({grad, self});
  return select(widen(self, result) <= limit.to(opmath(result)), 0, grad.to(result));
}

constexpr double kGeluScale = sqrt2 * inv_sqrtpi, kGeluCubic = 0.044715;

bool is_approximate(const std::string& form) {
  require(form == "none" || form == "tanh", "unknown approximation");
  return form == "tanh";
}

Value normal_cdf(const Value& x) { return 0.5 * (1 + erf(x * (1 / sqrt2))); }
Value gelu_tanh(const Value& x) { return tanh(kGeluScale * (x + kGeluCubic * x * x * x)); }

Value gelu(const Tensor& self, const std::string& form) {
  const Value x = widen(self);
  return (x * (is_approximate(form) ? 0.5 * (1 + gelu_tanh(x)) : normal_cdf(x)))
      .to(common_float({self}));
}

Value gelu_slope(const Value& x) {
  return normal_cdf(x) + x * (kGeluScale / 2) * exp(-0.5 * x * x);
}

Value gelu_tanh_slope(const Value& x) {
  const Value t = gelu_tanh(x);
  return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * kGeluScale * (1 + 3 * kGeluCubic * x * x);
}

Value gelu_backward(const Tensor& grad, const Tensor& self, const std::string& form) {
  return is_approximate(form) ? chain_rule<gelu_tanh_slope>(grad, self)
                              : chain_rule<gelu_slope>(grad, self);
}

Value silu(const Tensor& self) {
  return (widen(self) * logistic(widen(self))).to(common_float({self}, true));
}
Value silu_slope(const Value& x) { return logistic(x) * (1 + x * (1 - logistic(x))); }
Value sigmoid_slope(const Value& y) { return (1 - y) * y; }
Value tanh_slope(const Value& y) { return 1 - y * y; }

Value leaky_relu(const Tensor& self, const Tensor& slope) {
  const Value x = widen(self);
  return select(x > 0, x, x * slope.to(x.dtype())).to(common_float({self}));
}

Value leaky_relu_backward(const Tensor& grad, const Tensor& self, const Tensor& slope,
                          bool is_result) {
  if (is_result) {
    guard(
        {slope}, [](auto numbers) { return numbers[0] >= 0; },
        "In-place leakyReLu backward needs a slope that is not negative. Use the out-of-place "
        "form.");
  }
  const Value g = widen(grad);
  return select(self > 0, g, g * slope.to(g.dtype())).to(common_float({grad, self}));
}

const PointwiseLowerings lowerings{
    {"relu", relu},
    {"threshold", threshold},
    {"threshold_backward", threshold_backward},
    {"sigmoid", promoting<logistic>},
    {"sigmoid_backward", chain_rule<sigmoid_slope, true>},
    {"tanh", promoting<hlo::tanh>},
    {"tanh_backward", chain_rule<tanh_slope, true>},
    {"gelu", gelu},
    {"gelu_backward", gelu_backward},
    {"silu", silu},
    {"silu_backward", chain_rule<silu_slope>},
    {"leaky_relu", leaky_relu},
    {"leaky_relu_backward", leaky_relu_backward},
};

}  // namespace
}  // namespace systole::lowering

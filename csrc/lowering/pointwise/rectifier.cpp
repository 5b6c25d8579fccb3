// Activation functions made of straight or quadratic pieces, and their gradients.
#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"
#include "lowering/pointwise/floats.h"
#include "lowering/random/random.h"

namespace systole::lowering {
namespace {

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

Value leaky_relu(const Tensor& self, const Tensor& slope) {
  const Value x = widen(self);
  return select(x > 0, x, x * slope.to(x.dtype())).to(common_float({self}));
}

Value leaky_relu_backward(const Tensor& grad, const Tensor& self, const Tensor& slope,
                          bool is_result) {
  if (is_result) {
    guard_not_negative(
        slope,
        "In-place leakyReLu backward needs a slope that is not negative. Use the out-of-place "
        "form.");
  }
  const Value g = widen(grad);
  return select(self > 0, g, g * slope.to(g.dtype())).to(common_float({grad, self}));
}

Value prelu(const Tensor& self, const Tensor& weight) {
  const Value x = widen(self);
  return select(x > 0, x, x * widen(weight)).to(common_float({self, weight}));
}

Values prelu_backward(const Tensor& grad, const Tensor& self, const Tensor& weight) {
  const DType dtype = common_float({grad, self, weight});
  const Value g = widen(grad), x = widen(self);
  const Value of_input = select(x > 0, g, g * widen(weight));
  return {of_input.to(dtype), broadcast_to(select(x > 0, 0, g * x), of_input.dims()).to(dtype)};
}

Value rrelu(const Tensor& self, const Tensor& noise, const Tensor& lower, const Tensor& upper,
            bool training) {
  const DType dtype = within(Domain::real, self.dtype());
  const Value x = widen(self);
  const auto [low, high] = convert(x.dtype(), lower, upper);
  if (!training) return select(x > 0, x, x * ((low + high) / 2)).to(dtype);
  const Value drawn = low + (high - low) * RandomKey::of_call().uniform(x.dims(), x.dtype());
  const Value slope = select(x <= 0, drawn, 1).to(common_float({self, noise}));
  update(noise, slope);
  return (x * widen(slope)).to(dtype);
}

Value hardtanh(const Tensor& self, const Coefficient& low, const Coefficient& high) {
  require(self.dtype() != pred, "not defined for bool");
  if (is_unsigned(self.dtype())) {
    guard(
        {low, high}, [](auto ends) { return ends[0] > -1 && ends[1] > -1; },
        "cannot do hardtanh on an unsigned type with negative limits");
  }
  return clamp(self, low.checked_to(self.dtype()), high.checked_to(self.dtype()));
}

Value hardtanh_backward(const Tensor& grad, const Tensor& self, const Coefficient& low,
                        const Coefficient& high) {
  const DType result = within(Domain::real, result_type({grad, self}));
  const Value x = widen(self, result);
  return select((x <= low.to(x.dtype())) | (x >= high.to(x.dtype())), 0, grad.to(result));
}

Value hardsigmoid(const Value& x) { return clamp(x + 3, 0, 6) / 6; }
Value hardsigmoid_backward(const Value& g, const Value& x) { return select(abs(x) < 3, g / 6, 0); }
Value hardswish(const Value& x) { return x * hardsigmoid(x); }

Value hardswish_backward(const Value& g, const Value& x) {
  return select(x <= -3, 0, select(x < 3, g * (x / 3 + 0.5), g));
}

// Zero where `self` is within `lambda` of it: hardshrink, and the gradient of either shrink.
Value outside_band(const Tensor& kept, const Tensor& self, const Coefficient& lambda) {
  const DType result = within(Domain::real, result_type({kept, self}));
  return select(abs(self.to(result)) <= lambda.checked_to(result), 0, kept.to(result));
}

Value hardshrink(const Tensor& self, const Coefficient& lambda) {
  return outside_band(self, self, lambda);
}

Value softshrink(const Tensor& self, const Coefficient& lambda) {
  const double most = largest_finite(self.dtype());
  guard(
      {lambda}, [=](auto numbers) { return numbers[0] >= 0 && numbers[0] <= most; },
      concat("lambda must be in range [0, ", most, "] for input dtype ", self.dtype()));
  const Value x = widen(self), width = lambda.to(x.dtype());
  return (x - clamp(x, -width, width)).to(self.dtype());
}

const PointwiseLowerings lowerings{
    {"relu", relu},
    {"threshold", ordered<as_unary, threshold>},
    {"threshold_backward", ordered<second_leads, threshold_backward>},
    {"leaky_relu", ordered<as_unary, leaky_relu>},
    {"leaky_relu_backward", ordered<second_leads, leaky_relu_backward>},
    {"_prelu_kernel", prelu},
    {"_prelu_kernel_backward", prelu_backward},
    {"rrelu_with_noise", rrelu},
    {"hardtanh", ordered<like_first, hardtanh>},
    {"hardtanh_backward", hardtanh_backward},
    {"hardsigmoid", floating<hardsigmoid>},
    {"hardsigmoid_backward", floating_pair<hardsigmoid_backward>},
    {"hardswish", floating<hardswish>},
    {"hardswish_backward", floating_pair<hardswish_backward>},
    {"hardshrink", ordered<as_unary, hardshrink>},
    {"hardshrink_backward", outside_band},
    {"softshrink", ordered<as_unary, softshrink>},
    {"softshrink_backward", outside_band},
};

}  // namespace
}  // namespace systole::lowering

// Smooth activation functions and their gradients.
#include <numbers>

#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"

namespace systole::lowering {
namespace {

using std::numbers::inv_sqrtpi, std::numbers::sqrt2;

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

Value mish(const Value& x) { return x * tanh(log1p(exp(x))); }

Value mish_slope(const Value& x) {
  const Value t = tanh(log1p(exp(x)));
  return t + x * logistic(x) * (1 - t * t);
}

Value log_sigmoid(const Value& x) { return minimum(x, 0) - log1p(exp(-abs(x))); }
Value log_sigmoid_slope(const Value& x) { return logistic(-x); }

Value elu(const Tensor& self, const Coefficient& alpha, const Coefficient& scale,
          const Coefficient& input_scale) {
  const Value x = widen(self);
  const auto [depth, outer, inner] = convert(x.dtype(), alpha, scale, input_scale);
  return select(x < 0, expm1(x * inner) * (depth * outer), x * outer)
      .to(within(Domain::real, self.dtype()));
}

Value elu_backward(const Tensor& grad, const Coefficient& alpha, const Coefficient& scale,
                   const Coefficient& input_scale, bool is_result, const Tensor& at) {
  if (is_result) {
    guard_not_negative(
        alpha,
        "In-place elu backward needs an alpha that is not negative. Use the out-of-place form.");
  }
  const DType result = within(Domain::real, result_type({grad, at}));
  const Value x = widen(at, result);
  const auto [depth, outer, inner] = convert(x.dtype(), alpha, scale, input_scale);
  const Value above_floor = is_result ? x + depth * outer : depth * outer * exp(x * inner);
  return (widen(grad, result) * select(x <= 0, inner * above_floor, outer)).to(result);
}

Value softplus(const Tensor& self, const Coefficient& beta, const Tensor& threshold) {
  const Value x = widen(self);
  const auto [sharpness, limit] = convert(x.dtype(), beta, threshold);
  return select(x * sharpness > limit, x, log1p(exp(x * sharpness)) / sharpness)
      .to(within(Domain::real, self.dtype()));
}

Value softplus_backward(const Tensor& grad, const Tensor& self, const Coefficient& beta,
                        const Tensor& threshold) {
  const DType result = within(Domain::real, result_type({grad, self}));
  const Value x = widen(self, result) * beta.to(opmath(result)), g = widen(grad, result);
  return select(x > threshold.to(x.dtype()), g, g * logistic(x)).to(result);
}

// The two halves of a gated linear unit's input, or of its tangent.
std::array<Value, 2> halves(const Tensor& x, int64_t dim) {
  within(Domain::real, x.dtype());
  require(x.size(dim) % 2 == 0, "the dimension to halve must be even");
  const int64_t half = x.size(dim) / 2;
  return {narrow(widen(x), dim, 0, half), narrow(widen(x), dim, half, half)};
}

Tensor glu(const Tensor& self, Dim dim) {
  const auto [a, b] = halves(self, dim);
  Tensor half = a;
  half.strides = self.strides;
  return laid_out((a * logistic(b)).to(self.dtype()), half.memory_order());
}

Value glu_backward(const Tensor& grad, const Tensor& self, int64_t dim) {
  dim = wrap_dim(dim, self.rank());
  const auto [a, b] = halves(self, dim);
  const Value g = broadcast_to(widen(grad), a.dims()), gate = logistic(b);
  return concatenate({g * gate, g * a * sigmoid_slope(gate)}, dim).to(common_float({self, grad}));
}

Value glu_jvp(Unused /*result*/, const Tensor& self, const Tensor& tangent, int64_t dim) {
  dim = wrap_dim(dim, self.rank());
  const auto [a, b] = halves(self, dim);
  const auto [da, db] = halves(tangent, dim);
  return (da * logistic(b) + a * sigmoid_slope(logistic(b)) * db).to(self.dtype());
}

Value glu_backward_jvp(Unused /*result*/, const Tensor& grad, const Tensor& self,
                       const Tensor& grad_tangent, const Tensor& tangent, int64_t dim) {
  dim = wrap_dim(dim, self.rank());
  const auto [a, b] = halves(self, dim);
  const auto [da, db] = halves(tangent, dim);
  const Value g = widen(grad), dg = widen(grad_tangent), gate = logistic(b);
  const Value slope = sigmoid_slope(gate);
  return concatenate(
             {dg * gate + g * slope * db, slope * (dg * a + g * (da + a * (1 - 2 * gate) * db))},
             dim)
      .to(self.dtype());
}

// As on CUDA, the buffer is empty.
Values log_sigmoid_forward(const Tensor& self) {
  return {floating<log_sigmoid>(self), zeros({0}, self.dtype())};
}

const PointwiseLowerings lowerings{
    {"sigmoid", promoting<logistic>},
    {"sigmoid_backward", chain_rule<sigmoid_slope, Domain::complex>},
    {"tanh", promoting<hlo::tanh>},
    {"tanh_backward", chain_rule<tanh_slope, Domain::complex>},
    {"gelu", gelu},
    {"gelu_backward", gelu_backward},
    {"silu", silu},
    {"silu_backward", chain_rule<silu_slope>},
    {"mish", floating<mish>},
    {"mish_backward", chain_rule<mish_slope>},
    {"log_sigmoid_forward", ordered<contiguous, log_sigmoid_forward>},
    {"log_sigmoid_backward",
     [](const Tensor& grad, const Tensor& self, Unused /*buffer*/) {
       return chain_rule<log_sigmoid_slope>(grad, self);
     }},
    {"elu", ordered<as_unary, elu>},
    {"elu_backward", elu_backward},
    {"softplus", ordered<as_unary, softplus>},
    {"softplus_backward", softplus_backward},
    {"glu", glu},
    {"glu_jvp", glu_jvp},
};

const Lowerings row_major{
    {"glu_backward", glu_backward},
    {"glu_backward_jvp", glu_backward_jvp},
};

}  // namespace
}  // namespace systole::lowering

// Normalisation over the last dimensions. Statistics stay in float32, as on CUDA.
#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/reduction/reduce.h"

namespace systole::lowering {
namespace {

Dims normalized_dims(const Tensor& input, const Dims& shape, const Tensors& parameters) {
  require(!shape.empty() && std::ssize(shape) <= input.rank(), "normalized_shape does not fit");
  Dims dims = range(input.rank() - std::ssize(shape), input.rank());
  require(pick(input.dims(), dims) == shape, "normalized_shape does not fit");
  const DType dtype = common_float({input});
  for (const Tensor& parameter : parameters) {
    require(!parameter.defined() ||
                (parameter.dims() == shape &&
                 (parameter.dtype() == dtype || parameter.dtype() == opmath(dtype))),
            "a parameter does not fit");
  }
  return dims;
}

Values layer_norm(const Tensor& input, const Dims& shape, const Tensor& weight, const Tensor& bias,
                  double eps) {
  const Dims dims = normalized_dims(input, shape, {weight, bias});
  const Value x = widen(input), centre = centre_of(x, dims), centred = x - centre;
  const Value rstd = rsqrt(mean(centred * centred, dims, true) + eps);
  Value y = centred * rstd;
  if (weight.defined()) y = y * widen(weight);
  if (bias.defined()) y = y + widen(bias);
  return {y.to(input.dtype()), product(shape) == 0 ? zeros_like(centre) : centre, rstd};
}

Values layer_norm_backward(const Tensor& grad, const Tensor& input, const Dims& shape,
                           const Tensor& centre, const Tensor& rstd, const Tensor& weight,
                           const Tensor& bias, const Dims& wanted) {
  const Dims dims = normalized_dims(input, shape, {weight, bias}), batch = range(dims[0]);
  const auto per_row = [&](const Tensor& x) {
    return reshape(x.to(opmath(input.dtype())), reduced_dims(input, dims, true));
  };
  const Value g = widen(grad), normal = (widen(input) - per_row(centre)) * per_row(rstd);
  const Value scaled = weight.defined() ? g * widen(weight) : g;
  Values grads(3);
  if (wanted[0] != 0) {
    grads[0] = (per_row(rstd) *
                (scaled - mean(scaled, dims, true) - normal * mean(scaled * normal, dims, true)))
                   .to(input.dtype());
  }
  if (wanted[1] != 0) grads[1] = fast_sum(g * normal, batch).to(weight.dtype());
  if (wanted[2] != 0) grads[2] = fast_sum(g, batch).to(bias.dtype());
  return grads;
}

const Lowerings lowerings{
    {"native_layer_norm", layer_norm},
    {"native_layer_norm_backward", layer_norm_backward},
};

}  // namespace
}  // namespace systole::lowering

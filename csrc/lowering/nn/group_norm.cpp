// Normalisation over groups of channels, and of weights.
#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/reduction/reduce.h"

namespace systole::lowering {
namespace {

// An input seen as [batch, channel, position]. The groups appear only in arrays without positions.
struct Grouped {
  Grouped(const Tensor& input, const Tensors& parameters, int64_t batch, int64_t channels,
          int64_t positions, int64_t groups)
      : stored(common_float({input})) {
    require(groups > 0 && channels > 0 && channels % groups == 0 && !is_float8(stored),
            "the channels do not divide into groups");
    x = reshape(widen(input), {batch, channels, positions});
    in_groups = {batch, groups, channels / groups};
    for (const Tensor& parameter : parameters) {
      if (!parameter.defined()) continue;
      require(parameter.numel() == channels &&
                  (parameter.dtype() == stored || parameter.dtype() == x.dtype()),
              "a parameter does not fit");
      stored = parameter.dtype();
    }
  }

  Value per_channel(const Tensor& parameter) const {
    return reshape(widen(parameter), {x.size(1), 1});
  }
  Value per_group(const Value& statistic) const {
    const Value column = reshape(statistic.to(x.dtype()), with(in_groups, 2, 1));
    return materialized(reshape(broadcast_to(column, in_groups), with(x.dims(), 2, 1)));
  }
  // Each group's mean, given each channel's sum.
  Value average(const Value& sums) const {
    return sum(reshape(sums, in_groups), {2}) / std::max<int64_t>(in_groups[2] * x.size(2), 1);
  }
  static Value total(const Value& value) { return fast_sum(value, {2}, true); }
  static Tensor result(const Tensor& input, const Value& value) {
    return in_format_of(input, reshape(value.to(input.dtype()), input.dims()));
  }

  Value x;
  Dims in_groups;
  // The dtype of the statistics and of the parameters' gradients.
  DType stored;
};

Tensors group_norm(const Tensor& input, const Tensor& weight, const Tensor& bias, int64_t batch,
                   int64_t channels, int64_t positions, int64_t groups, double eps) {
  const Grouped grouped(input, {weight, bias}, batch, channels, positions, groups);
  const Value rough = grouped.average(Grouped::total(grouped.x));
  const Value centre = corrected_mean(
                  rough, grouped.average(Grouped::total(grouped.x - grouped.per_group(rough)))),
              centred = grouped.x - grouped.per_group(centre),
              rstd = rsqrt(grouped.average(Grouped::total(centred * centred)) + eps);
  Value y = centred * grouped.per_group(rstd);
  if (weight.defined()) y = y * grouped.per_channel(weight);
  if (bias.defined()) y = y + grouped.per_channel(bias);
  return {Grouped::result(input, y), centre.to(grouped.stored), rstd.to(grouped.stored)};
}

Tensors group_norm_backward(const Tensor& grad, const Tensor& input, const Tensor& centre,
                            const Tensor& rstd, const Tensor& weight, int64_t batch,
                            int64_t channels, int64_t positions, int64_t groups,
                            const Dims& wanted) {
  const Grouped grouped(input, {weight}, batch, channels, positions, groups);
  require(grad.dtype() == input.dtype(), "the gradient does not fit");
  const Value g = materialized(reshape(widen(grad), grouped.x.dims())),
              scale = grouped.per_group(rstd),
              normal = (grouped.x - grouped.per_group(centre)) * scale;
  // All that follows needs only these two passes over the positions.
  const Value sum_g = Grouped::total(g), dot = Grouped::total(g * normal);
  const Value gain = weight.defined() ? grouped.per_channel(weight) : scalar(g.dtype(), 1);
  const auto average = [&](const Value& sums) {
    return grouped.per_group(grouped.average(sums * gain));
  };
  const auto of_parameter = [&](const Value& sums) {
    return flatten(sum(sums, {0})).to(weight.defined() ? weight.dtype() : centre.dtype());
  };
  Tensors grads(3);
  if (wanted[0] != 0)
    grads[0] = Grouped::result(input, scale * (g * gain - average(sum_g) - normal * average(dot)));
  if (wanted[1] != 0) grads[1] = of_parameter(dot);
  if (wanted[2] != 0) grads[2] = of_parameter(sum_g);
  return grads;
}

// Sums over all but `dim`, which is the first or the last.
Value slice_sums(const Value& x, int64_t dim) {
  require(x.numel() > 0 && x.rank() > 0 && (dim == 0 || dim == x.rank() - 1),
          "only the first or the last dimension can be kept");
  return sum(x, drop(range(x.rank()), {dim}), true);
}

Values weight_norm(const Tensor& direction, const Tensor& length, int64_t dim) {
  const DType dtype = common_float({direction, length});
  const Value v = widen(direction), norm = sqrt(slice_sums(v * v, dim));
  return {(v * (reshape(widen(length), norm.dims()) / norm)).to(dtype),
          reshape(norm, length.dims())};
}

Values weight_norm_backward(const Tensor& grad, const Tensor& direction, const Tensor& length,
                            const Tensor& norms, int64_t dim) {
  const DType dtype = common_float({grad, direction, length});
  require(grad.dims() == direction.dims(), "the gradient does not fit");
  const Value v = widen(direction), g = widen(grad), dot = slice_sums(g * v, dim),
              norm = reshape(norms.to(v.dtype()), dot.dims());
  const Value by_direction =
      reshape(widen(length), dot.dims()) / norm * (g - v * (dot / (norm * norm)));
  return {by_direction.to(dtype), reshape(dot / norm, length.dims()).to(dtype)};
}

const Lowerings lowerings{
    {"native_group_norm", group_norm},
    {"native_group_norm_backward", group_norm_backward},
    {"_weight_norm_interface", weight_norm},
    {"_weight_norm_interface_backward", weight_norm_backward},
};

}  // namespace
}  // namespace systole::lowering

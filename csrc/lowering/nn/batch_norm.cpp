// Batch normalisation, and the steps that SyncBatchNorm makes of it.
#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/core/strides.h"
#include "lowering/reduction/reduce.h"

namespace systole::lowering {
namespace {

// An input [batch, channel, ...] and the vectors, one number a channel, that go with it. The
// formulas put the channel last, as convolution does, so that the transposes between the two
// cancel.
class Channels {
 public:
  Channels(const Tensor& input, const Tensors& vectors)
      : stored(common_float({input})), input_(input) {
    require(input.rank() >= 2 && !is_float8(stored), "cannot normalise ", input.type());
    x = move_dim(widen(input), 1, input.rank() - 1);
    others_ = range(input.rank() - 1);
    count = product(pick(x.dims(), others_));
    for (const Tensor& vector : vectors) {
      if (!vector.defined()) continue;
      require(vector.dims() == Dims{input.size(1)} &&
                  (vector.dtype() == input.dtype() || vector.dtype() == x.dtype()),
              vector.type(), " does not fit the channels of ", input.type());
      if (vector.dtype() == x.dtype()) stored = x.dtype();
    }
  }

  Value total(const Value& value) const { return fast_sum(value, others_); }

  // The mean and the biased variance.
  std::pair<Value, Value> moments() const {
    require(x.numel() > 0, "an empty input has no statistics");
    // Taken about a channel's first element, the mean of equal elements is exact.
    Value first = x;
    for (int64_t dim : others_) first = narrow(first, dim, 0, 1);
    first = flatten(select(is_finite(first), first, 0));
    const Value centre = first + mean(x - first, others_), centred = x - centre;
    return {centre, mean(centred * centred, others_)};
  }

  Tensor normalised(const Value& centre, const Value& rstd, const Tensor& weight,
                    const Tensor& bias) const {
    const Value y = (x - centre) * gain(rstd, weight);
    const Tensor output = result(bias.defined() ? y + widen(bias) : y);
    // An input that fits both formats, as one of a single pixel does, counts as contiguous.
    return is_contiguous(input_) ? laid_out(output, {}) : output;
  }

  Value gradient(const Tensor& grad) const {
    require(grad.type() == input_.type(), "the gradient does not fit");
    return move_dim(widen(grad), 1, x.rank() - 1);
  }

  // The input's gradient in training, given the means of `g` and of `g * (x - centre)`.
  Tensor input_gradient(const Value& g, const Value& centre, const Value& rstd,
                        const Tensor& weight, const Value& mean_g, const Value& mean_dot) const {
    return result((g - mean_g - (x - centre) * (mean_dot * rstd * rstd)) * gain(rstd, weight));
  }

  static Value gain(const Value& rstd, const Tensor& weight) {
    return weight.defined() ? rstd * widen(weight) : rstd;
  }
  Tensor result(const Value& value) const {
    return in_format_of(input_, move_dim(value.to(input_.dtype()), x.rank() - 1, 1));
  }

  Value x;
  // The dtype of the statistics and of the parameters' gradients.
  DType stored;
  int64_t count = 0;

 private:
  Tensor input_;
  Dims others_;
};

Value inverse_deviation(const Value& variance, double eps) {
  return eps == 0 ? select(variance == 0, 0, rsqrt(variance)) : rsqrt(variance + eps);
}

void track(const Tensor& running, const Value& value, const Coefficient& momentum) {
  if (!running.defined()) return;
  const Value rate = momentum.to(value.dtype());
  update(running, rate * value + (1 - rate) * running.to(value.dtype()));
}

Value unbiased(const Value& variance, int64_t count) {
  return variance * (static_cast<double>(count) / static_cast<double>(count - 1));
}

Tensors batch_norm(const Tensor& input, const Tensor& weight, const Tensor& bias,
                   const Tensor& running_mean, const Tensor& running_var, bool training,
                   const Coefficient& momentum, double eps) {
  const Channels channels(input, {weight, bias, running_mean, running_var});
  require(running_mean.defined() == running_var.defined() && (training || running_mean.defined()),
          "a running statistic is missing");
  if (!training) {
    const Value none = zeros({0}, channels.stored);
    return {channels.normalised(widen(running_mean), rsqrt(widen(running_var) + eps), weight, bias),
            none, none};
  }
  const auto [centre, variance] = channels.moments();
  const Value rstd = inverse_deviation(variance, eps);
  track(running_mean, centre, momentum);
  track(running_var, unbiased(variance, channels.count), momentum);
  return {channels.normalised(centre, rstd, weight, bias), centre.to(channels.stored),
          rstd.to(channels.stored)};
}

Tensors batch_norm_without_stats(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                 bool training, Unused /*momentum*/, double eps) {
  return batch_norm(input, weight, bias, {}, {}, training, {}, eps);
}

Tensors batch_norm_with_update(const Tensor& input, const Tensor& weight, const Tensor& bias,
                               const Tensor& running_mean, const Tensor& running_var,
                               const Coefficient& momentum, double eps) {
  Tensors results = batch_norm(input, weight, bias, running_mean, running_var, true, momentum, eps);
  results.emplace_back(zeros({0}, u8));  // cuDNN's reserve.
  return results;
}

Tensors batch_norm_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                            const Tensor& running_mean, const Tensor& running_var,
                            const Tensor& saved_mean, const Tensor& saved_rstd, bool training,
                            double eps, const Dims& wanted) {
  const Tensor& first = training ? saved_mean : running_mean;
  const Tensor& second = training ? saved_rstd : running_var;
  require(first.defined() && second.defined(), "a statistic is missing");
  const Channels channels(input, {weight, first, second});
  const Value g = channels.gradient(grad), centre = widen(first),
              rstd = training ? widen(second) : rsqrt(widen(second) + eps);
  const Value sum_g = channels.total(g), dot = channels.total(g * (channels.x - centre));
  Tensors grads(3);
  if (wanted[0] != 0) {
    grads[0] = training ? channels.input_gradient(g, centre, rstd, weight, sum_g / channels.count,
                                                  dot / channels.count)
                        : channels.result(g * Channels::gain(rstd, weight));
  }
  if (wanted[1] != 0) grads[1] = (dot * rstd).to(channels.stored);
  if (wanted[2] != 0) grads[2] = sum_g.to(channels.stored);
  return grads;
}

Tensors batch_norm_backward_with_reserve(const Tensor& grad, const Tensor& input,
                                         const Tensor& weight, const Tensor& running_mean,
                                         const Tensor& running_var, const Tensor& saved_mean,
                                         const Tensor& saved_rstd, bool training, double eps,
                                         const Dims& wanted, Unused /*reserve*/) {
  return batch_norm_backward(grad, input, weight, running_mean, running_var, saved_mean, saved_rstd,
                             training, eps, wanted);
}

Values update_stats(const Tensor& input, const Tensor& running_mean, const Tensor& running_var,
                    const Coefficient& momentum) {
  const Channels channels(input, {running_mean, running_var});
  const auto [centre, variance] = channels.moments();
  track(running_mean, centre, momentum);
  track(running_var, unbiased(variance, channels.count), momentum);
  return {centre.to(channels.stored), variance.to(channels.stored)};
}

Values local_stats(const Tensor& input, double eps) {
  const auto [centre, variance] = Channels(input, {}).moments();
  return {centre, inverse_deviation(variance, eps)};
}

// Merges the statistics [rank, channel] of several ranks, of which some may have had no elements.
Values gather_stats(Unused /*input*/, const Tensor& centres, const Tensor& rstds,
                    const Tensor& running_mean, const Tensor& running_var,
                    const Coefficient& momentum, double eps, const Tensor& counts) {
  require(centres.rank() == 2 && rstds.type() == centres.type(), "the statistics do not fit");
  const DType dtype = opmath(common_float({centres}));
  const Value each = broadcast_to(reshape(counts.to(dtype), {counts.numel(), 1}), centres.dims()),
              count = sum(each, {0});
  const auto average = [&](const Value& x) {
    return sum(select(each == 0, 0, each * x), {0}) / count;
  };
  const Value centre = average(widen(centres)), offset = widen(centres) - centre;
  const Value variance = average(1 / (widen(rstds) * widen(rstds)) - eps + offset * offset);
  track(running_mean, centre, momentum);
  track(running_var, variance * count / (count - 1), momentum);
  return {centre, rsqrt(variance + eps)};
}

Tensor normalise_with(const Tensor& input, const Tensor& weight, const Tensor& bias,
                      const Tensor& centre, const Tensor& rstd, Unused /*eps*/) {
  return Channels(input, {weight, bias, centre, rstd})
      .normalised(widen(centre), widen(rstd), weight, bias);
}

Values backward_sums(const Tensor& grad, const Tensor& input, const Tensor& centre,
                     const Tensor& rstd, const Tensor& weight, bool for_input, bool for_weight,
                     bool for_bias) {
  const Channels channels(input, {weight, centre, rstd});
  const Value g = channels.gradient(grad), sum_g = channels.total(g),
              dot = channels.total(g * (channels.x - widen(centre)));
  const DType dtype = weight.defined() ? weight.dtype() : g.dtype();
  return {for_input ? sum_g : Value(), for_input ? dot : Value(),
          for_weight ? (dot * widen(rstd)).to(dtype) : Value(),
          for_bias ? sum_g.to(dtype) : Value()};
}

Tensor backward_from_sums(const Tensor& grad, const Tensor& input, const Tensor& centre,
                          const Tensor& rstd, const Tensor& weight, const Tensor& sum_g,
                          const Tensor& dot, const Tensor& counts) {
  const Channels channels(input, {weight, centre, rstd, sum_g, dot});
  const Value count = sum(flatten(counts.to(channels.x.dtype())), {0});
  return channels.input_gradient(channels.gradient(grad), widen(centre), widen(rstd), weight,
                                 widen(sum_g) / count, widen(dot) / count);
}

const Lowerings lowerings{
    {"native_batch_norm", batch_norm},
    {"_native_batch_norm_legit", batch_norm},
    {"_native_batch_norm_legit.no_stats", batch_norm_without_stats},
    {"_batch_norm_with_update", batch_norm_with_update},
    {"native_batch_norm_backward", batch_norm_backward},
    {"batch_norm_backward", batch_norm_backward_with_reserve},
    {"batch_norm_update_stats", update_stats},
    {"batch_norm_stats", local_stats},
    {"batch_norm_gather_stats", gather_stats},
    {"batch_norm_gather_stats_with_counts", gather_stats},
    {"batch_norm_elemt", normalise_with},
    {"batch_norm_backward_reduce", backward_sums},
    {"batch_norm_backward_elemt", backward_from_sums},
};

}  // namespace
}  // namespace systole::lowering

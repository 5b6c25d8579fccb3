// Loss functions.
#include "lowering/nn/loss.h"

#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"
#include "lowering/reduction/reduce.h"

namespace systole::lowering {
namespace {

// The targets of a negative log-likelihood. Classes lie along dimension 1, or 0 without a batch.
struct Labels {
  Labels(const Tensor& self, const Tensor& target, const Tensor& weight, int64_t ignore_index)
      : dim(self.rank() == 1 ? 0 : 1) {
    const DType dtype = opmath(common_float({self, weight}));
    const int64_t classes = self.size(dim);
    const Dims batch = drop(self.dims(), {dim});
    require(target.dtype() == i64 || target.dtype() == u8, "targets must be int64");
    require(target.dims() == batch || (batch.empty() && target.dims() == Dims{1}),
            "targets do not fit");
    require(!weight.defined() || weight.dims() == Dims{classes},
            "there must be a weight for each class");
    const Value labels = reshape(target.to(i64), batch);
    counted = labels != ignore_index;
    raise_if(counted & ((labels < 0) | (labels >= classes)), ErrorKind::index,
             "Target {} is out of bounds.", labels);
    index = labels.to(i32);
    const Value weights_by_class =
        weight.defined() ? gather(widen(weight), unsqueeze(index, index.rank()), {{0}})
                         : scalar(dtype, 1);
    weights = select(counted, weights_by_class, 0);
  }

  int64_t dim;
  Value counted, index, weights;
};

template <int kLeastRank, int kMostRank>
Values nll_loss(const Tensor& self, const Tensor& target, const Tensor& weight, int64_t reduction,
                int64_t ignore_index) {
  require(self.rank() >= kLeastRank && self.rank() <= kMostRank, "the input has the wrong rank");
  const Labels labels(self, target, weight, ignore_index);
  const Dims batch = range(labels.index.rank());
  const Value picked = gather(self, unsqueeze(labels.index, labels.index.rank()),
                              {{labels.dim}, drop(range(self.rank()), {labels.dim}), batch});
  const Value losses = select(labels.counted, -widen(picked) * labels.weights, 0),
              total = sum(labels.weights, batch);
  if (reduction == kNoReduction && self.rank() > 1)
    return {losses.to(self.dtype()), scalar(self.dtype(), 0)};
  return {(reduction == kMean ? sum(losses, batch) / total : sum(losses, batch)).to(self.dtype()),
          total.to(self.dtype())};
}

Value nll_loss_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                        const Tensor& weight, int64_t reduction, int64_t ignore_index,
                        const Tensor& total) {
  const Labels labels(self, target, weight, ignore_index);
  const Value g = reshape(widen(grad), reduction == kNoReduction ? labels.index.dims() : Dims{});
  const Value slope = -labels.weights * (reduction == kMean ? g / reshape(widen(total), {}) : g);
  const Value hit = iota(self.dims(), labels.dim) ==
                    unsqueeze(select(labels.counted, labels.index, -1), labels.dim);
  return select(hit, unsqueeze(slope, labels.dim), 0).to(self.dtype());
}

// A loss that is a function of each element's error, and its gradient.
using OfError = std::function<Value(const Value&)>;

Value error_loss(const Tensor& self, const Tensor& target, int64_t reduction, const OfError& loss) {
  const DType result = within(Domain::real, result_type({self, target}));
  return reduce_loss(loss(widen(self, result) - widen(target, result)), reduction).to(result);
}

Value error_loss_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                          int64_t reduction, const OfError& slope) {
  const DType result = within(Domain::real, result_type({self, target}));
  const Value error = widen(self, result) - widen(target, result);
  return (slope(error) * spread_gradient(widen(grad, result), error, reduction)).to(self.dtype());
}

Value mse_loss(const Tensor& self, const Tensor& target, int64_t reduction) {
  return error_loss(self, target, reduction, [](const Value& error) { return error * error; });
}

Value mse_loss_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                        int64_t reduction) {
  return error_loss_backward(grad, self, target, reduction,
                             [](const Value& error) { return 2 * error; });
}

Value smooth_l1_loss(const Tensor& self, const Tensor& target, int64_t reduction,
                     const Coefficient& beta) {
  guard(
      {beta}, [](auto numbers) { return numbers[0] >= 0; },
      "smooth_l1_loss does not support negative values for beta.");
  return error_loss(self, target, reduction, [&](const Value& error) {
    const Value size = abs(error), knee = beta.to(error.dtype());
    return select(size < knee, 0.5 * size * size / knee, size - 0.5 * knee);
  });
}

Value smooth_l1_loss_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                              int64_t reduction, const Coefficient& beta) {
  return error_loss_backward(grad, self, target, reduction, [&](const Value& error) {
    return clamp(error / beta.to(error.dtype()), -1, 1);
  });
}

Value huber_loss(const Tensor& self, const Tensor& target, int64_t reduction,
                 const Coefficient& delta) {
  guard(
      {delta}, [](auto numbers) { return numbers[0] > 0; },
      "huber_loss does not support non-positive values for delta.");
  return error_loss(self, target, reduction, [&](const Value& error) {
    const Value size = abs(error), knee = delta.to(error.dtype());
    return select(size < knee, 0.5 * size * size, knee * (size - 0.5 * knee));
  });
}

Value huber_loss_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                          int64_t reduction, const Coefficient& delta) {
  return error_loss_backward(grad, self, target, reduction, [&](const Value& error) {
    const Value knee = delta.to(error.dtype());
    return clamp(error, -knee, knee);
  });
}

Value weighted(const Value& x, const Tensor& weight) {
  if (!weight.defined()) return x;
  require(!is_complex(weight.dtype()), "weights must be real");
  return x * broadcast_to(weight.to(x.dtype()), x.dims());
}

Value binary_cross_entropy(const Tensor& self, const Tensor& target, const Tensor& weight,
                           int64_t reduction) {
  require(self.dims() == target.dims(), "targets do not fit");
  const DType dtype = common_float({self, target});
  const Value p = widen(self), y = widen(target);
  raise_if(~((p >= 0) & (p <= 1)), ErrorKind::runtime,
           "all elements of input should be between 0 and 1");
  raise_if(~((y >= 0) & (y <= 1)), ErrorKind::runtime,
           "all elements of target should be between 0 and 1");
  constexpr double kLeastLog = -100;
  const Value losses = (y - 1) * maximum(log1p(-p), kLeastLog) - y * maximum(log(p), kLeastLog);
  return reduce_loss(weighted(losses, weight), reduction).to(dtype);
}

Value binary_cross_entropy_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                                    const Tensor& weight, int64_t reduction) {
  require(self.dims() == target.dims(), "targets do not fit");
  const Value p = widen(self),
              g = broadcast_to(spread_gradient(widen(grad), p, reduction), p.dims());
  return weighted(g * (p - widen(target)) / maximum((1 - p) * p, 1e-12), weight)
      .to(common_float({self, target, grad}));
}

const Lowerings lowerings{
    {"nll_loss_forward", nll_loss<1, 2>},
    {"nll_loss_backward", nll_loss_backward},
    {"nll_loss2d_forward", nll_loss<4, 4>},
    {"nll_loss2d_backward", nll_loss_backward},
};

const PointwiseLowerings pointwise{
    {"mse_loss", mse_loss},
    {"mse_loss_backward", ordered<contiguous, mse_loss_backward>},
    {"smooth_l1_loss", smooth_l1_loss},
    {"smooth_l1_loss_backward", ordered<contiguous, smooth_l1_loss_backward>},
    {"huber_loss", ordered<like_first, huber_loss>},
    {"huber_loss_backward", ordered<contiguous, huber_loss_backward>},
    {"binary_cross_entropy", binary_cross_entropy},
    {"binary_cross_entropy_backward", ordered<like_second, binary_cross_entropy_backward>},
};

}  // namespace

Value reduce_loss(const Value& losses, int64_t reduction) {
  if (reduction == kNoReduction) return losses;
  return reduction == kMean ? mean(losses, range(losses.rank()))
                            : sum(losses, range(losses.rank()));
}

Value spread_gradient(const Value& grad, const Value& losses, int64_t reduction) {
  return reduction == kMean ? grad / losses.numel() : grad;
}

}  // namespace systole::lowering

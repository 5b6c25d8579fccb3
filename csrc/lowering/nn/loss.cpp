// Loss functions.
#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"
#include "lowering/reduction/reduce.h"

namespace systole::lowering {
namespace {

// ATen's values for a loss's `reduction`. Any other is a sum.
constexpr int64_t kNoReduction = 0, kMean = 1;

Value reduce_loss(const Value& losses, int64_t reduction) {
  if (reduction == kNoReduction) return losses;
  return reduction == kMean ? mean(losses, range(losses.rank()))
                            : sum(losses, range(losses.rank()));
}

// The gradient of each loss, given that of their reduction.
Value spread_gradient(const Value& grad, const Value& losses, int64_t reduction) {
  return reduction == kMean ? grad / losses.numel() : grad;
}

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
  guard_not_negative(beta, "smooth_l1_loss does not support negative values for beta.");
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
  guard_positive(delta, "huber_loss does not support non-positive values for delta.");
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

// The hinge losses below handle scores as [samples, classes].
Value as_rows(const Tensor& self) {
  within(Domain::wide, self.dtype());
  const int64_t classes = at_least_1d(self).size(-1);
  require(self.rank() <= 2 && classes > 0, "scores must be a vector or a matrix, with classes");
  return reshape(self, {self.numel() / classes, classes});
}

// The gradient of each sample's sum over classes, as a column.
Value sample_gradients(const Tensor& grad, const Value& scores, int64_t reduction) {
  const int64_t samples = scores.size(0);
  const Value g = reshape(grad, {reduction == kNoReduction ? samples : 1, 1}) / scores.size(1);
  return reduction == kMean ? g / samples : g;
}

// By how much each wrong class comes within the margin of a sample's one right class.
struct Violations {
  Violations(const Tensor& self, const Tensor& target, double p, const Tensor& margin,
             const Tensor& weight) {
    const Value scores = as_rows(self);
    const int64_t classes = scores.size(1);
    require(p == 1 || p == 2, "p must be 1 or 2");
    require(target.dtype() == i64 && target.rank() <= 1, "targets must be a vector of int64");
    require(!weight.defined() || (weight.rank() <= 1 && weight.numel() == classes),
            "there must be a weight for each class");
    const Value labels = reshape(target, {scores.size(0), 1});
    is_right = iota(scores.dims(), 1) == checked_index(labels, classes, ErrorKind::runtime);
    const auto of_right = [&](const Value& x) { return sum(select(is_right, x, 0), {1}, true); };
    const Value excess = margin.to(common_float({self, weight})) - of_right(scores) + scores;
    amounts = select(~is_right & (excess > 0), excess, 0);
    weights = weight.defined() ? of_right(weight) : scalar(self.dtype(), 1);
  }

  Value is_right, amounts, weights;
};

Value multi_margin(const Tensor& self, const Tensor& target, double p, const Coefficient& margin,
                   const Tensor& weight, int64_t reduction) {
  const auto [is_right, amounts, weights] = Violations(self, target, p, margin, weight);
  const Value losses = sum((p == 1 ? amounts : amounts * amounts) * weights, {1}) / amounts.size(1);
  return reduce_loss(reshape(losses, target.dims()), reduction);
}

Value multi_margin_backward(const Tensor& grad, const Tensor& self, const Tensor& target, double p,
                            const Coefficient& margin, const Tensor& weight, int64_t reduction) {
  const auto [is_right, amounts, weights] = Violations(self, target, p, margin, weight);
  const Value slopes = (p == 1 ? sign(amounts) : 2 * amounts) * weights;
  return reshape(select(is_right, -sum(slopes, {1}, true), slopes) *
                     sample_gradients(grad, amounts, reduction),
                 self.dims());
}

// The same for several right classes, which each sample lists up to its first -1.
struct PairViolations {
  PairViolations(const Tensor& self, const Tensor& target) {
    const Value scores = as_rows(self);
    const int64_t classes = scores.size(1);
    require(target.dtype() == i64 &&
                (self.rank() == 2 ? target.dims() == self.dims() : target.rank() <= 1),
            "targets do not fit");
    raise_if((target < -1) | (target >= classes), ErrorKind::runtime,
             "argument #2 'target' is out of range: {}", target);
    const Value labels = reshape(target, scores.dims()).to(i32), place = iota(scores.dims(), 1);
    const Value listed =
        select(place < amin(select(labels < 0, place, classes), {1}, true), labels, -1);
    mentions = sum((unsqueeze(listed, 2) == unsqueeze(place, 1)).to(self.dtype()), {1});
    const Value excess = 1 - unsqueeze(scores, 2) + unsqueeze(scores, 1);
    amounts =
        select(unsqueeze(mentions > 0, 2) & unsqueeze(mentions == 0, 1) & (excess > 0), excess, 0);
  }

  // [samples, classes], and [samples, right classes, wrong classes].
  Value mentions, amounts;
};

Values multilabel_margin(const Tensor& self, const Tensor& target, int64_t reduction) {
  const auto [mentions, amounts] = PairViolations(self, target);
  const Value losses = sum(amounts * unsqueeze(mentions, 2), {1, 2}) / mentions.size(1);
  return {reduce_loss(self.rank() == 2 ? losses : reshape(losses, {}), reduction),
          reshape(sign(mentions), target.dims())};
}

Value multilabel_margin_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                                 int64_t reduction, Unused /*is_target*/) {
  const auto [mentions, amounts] = PairViolations(self, target);
  const Value active = sign(amounts) * unsqueeze(mentions, 2);
  return reshape(
      (sum(active, {1}) - sum(active, {2})) * sample_gradients(grad, mentions, reduction),
      self.dims());
}

const Lowerings lowerings{
    {"nll_loss_forward", nll_loss<1, 2>},
    {"nll_loss_backward", nll_loss_backward},
    {"nll_loss2d_forward", nll_loss<4, 4>},
    {"nll_loss2d_backward", nll_loss_backward},
    {"multi_margin_loss", multi_margin},
    {"multi_margin_loss_backward", multi_margin_backward},
    {"multilabel_margin_loss_forward", multilabel_margin},
    {"multilabel_margin_loss_backward", multilabel_margin_backward},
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
}  // namespace systole::lowering

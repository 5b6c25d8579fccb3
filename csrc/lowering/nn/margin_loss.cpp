// Hinge losses over classes. Scores are handled as [samples, classes].
#include "lowering/core/pointwise.h"
#include "lowering/nn/loss.h"

namespace systole::lowering {
namespace {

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
    {"multi_margin_loss", multi_margin},
    {"multi_margin_loss_backward", multi_margin_backward},
    {"multilabel_margin_loss_forward", multilabel_margin},
    {"multilabel_margin_loss_backward", multilabel_margin_backward},
};

}  // namespace
}  // namespace systole::lowering

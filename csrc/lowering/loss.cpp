// Loss functions.
#include "lowering/loss.h"

#include "lowering/lowering.h"
#include "lowering/reduce.h"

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

Value mse_loss(const Tensor& self, const Tensor& target, int64_t reduction) {
  const DType result = result_type({self, target});
  require(is_float(result), "not implemented for ", result);
  const Value error = widen(self, result) - widen(target, result);
  return reduce_loss(error * error, reduction).to(result);
}

Value mse_loss_backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                        int64_t reduction) {
  const DType result = result_type({self, target});
  const Value error = widen(self, result) - widen(target, result);
  return (2 * error * spread_gradient(widen(grad, result), error, reduction)).to(self.dtype());
}

const Lowerings lowerings{
    {"nll_loss_forward", nll_loss<1, 2>},
    {"nll_loss_backward", nll_loss_backward},
    {"nll_loss2d_forward", nll_loss<4, 4>},
    {"nll_loss2d_backward", nll_loss_backward},
    {"mse_loss", mse_loss},
    {"mse_loss_backward", mse_loss_backward},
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

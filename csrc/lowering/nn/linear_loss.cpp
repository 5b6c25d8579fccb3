// What a cross entropy needs of a linear layer's logits, of which only one block exists at a time.
#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/linalg/matmul.h"

namespace systole::lowering {
namespace {

// Blocks of classes, and not of rows, so that each part of the weight's gradient is written once.
constexpr int64_t kBlockClasses = 2048;

// The last block is moved back to fit, and so repeats some classes of the one before it.
struct ClassBlock {
  ClassBlock(const Value& x, const Value& all_weights, const Value& bias, const Value& index)
      : size(std::min(kBlockClasses, all_weights.size(0))),
        start(minimum(index * size, all_weights.size(0) - size)),
        classes(start + iota({size}, 0)),
        is_new(classes >= index * size),
        weight(dynamic_narrow(all_weights, 0, start, size)),
        logits(contract(x, weight, {{1}, {1}})) {
    if (bias.defined()) logits = logits + dynamic_narrow(bias, 0, start, size).to(logits.dtype());
  }

  int64_t size;
  Value start, classes, is_new, weight, logits;
};

int64_t block_count(const Tensor& weight) { return divide_up(weight.size(0), kBlockClasses); }

// For each row, its target's logit, or zero if that is ignored, and the log-sum-exp of all logits.
Values linear_logits(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     const Tensor& target, int64_t ignored) {
  const DType wide = opmath(common_float({x, weight, bias}));
  require(x.rank() == 2 && weight.rank() == 2 && x.size(1) == weight.size(1) &&
              weight.size(0) > 0 && target.dims() == Dims{x.size(0)},
          "the sizes do not fit");
  const Value is_ignored = target == ignored;
  raise_if(~is_ignored & ((target < 0) | (target >= weight.size(0))), ErrorKind::index,
           "Target {} is out of bounds.", target);
  const Value wanted = unsqueeze(select(is_ignored, -1, target.to(i32)), 1);
  const Dims column{x.size(0), 1};
  const auto shift_for = [](const Value& peak) { return select(peak == -kInfinity, 0, peak); };
  const Values sums = for_loop(
      block_count(weight),
      {full(column, wide, -kInfinity), zeros(column, wide), zeros(column, wide)},
      [&](const Value& i, const Values& now) {
        const ClassBlock block(x, weight, bias, i);
        const Value logits = select(block.is_new, block.logits, -kInfinity);
        const Value peak = maximum(now[0], forms().softmax_shift(logits, 1)),
                    shift = shift_for(peak);
        const Value is_target = block.is_new & (block.classes == wanted);
        return Values{peak, now[1] * exp(now[0] - shift) + fast_sum(exp(logits - shift), {1}, true),
                      now[2] + fast_sum(select(is_target, logits, 0), {1}, true)};
      });
  return {flatten(sums[2]), flatten(shift_for(sums[0]) + log(sums[1]))};
}

// The gradients of `x`, the weight and the bias. That of a frozen weight has no rows.
Values linear_logits_backward(const Tensor& by_picked, const Tensor& by_log_total, const Tensor& x,
                              const Tensor& weight, const Tensor& bias, const Tensor& target,
                              const Tensor& log_total, bool with_weight) {
  const DType dtype = common_float({x, weight, bias}), wide = opmath(dtype);
  const DType stored = forms().dtype_for_partial_write(dtype, weight.type().bytes());
  const auto as_column = [](const Value& vector) { return unsqueeze(vector, 1); };
  const Values totals = for_loop(
      block_count(weight),
      {zeros(x.dims(), wide), zeros({with_weight ? weight.size(0) : 0, weight.size(1)}, stored),
       zeros({weight.size(0)}, wide)},
      [&](const Value& i, const Values& now) {
        const ClassBlock block(x, weight, bias, i);
        const Value slope = materialized(
            exp(block.logits - as_column(log_total)) * as_column(by_log_total) +
            select(block.classes == as_column(target.to(i32)), as_column(by_picked), 0));
        Values next{
            now[0] + contract(select(block.is_new, slope, 0).to(dtype), block.weight, {{1}, {0}}),
            now[1], dynamic_update_slice(now[2], fast_sum(slope, {0}), {block.start})};
        if (with_weight) {
          const Value part = contract(slope.to(dtype), x, {{0}, {0}}).to(dtype);
          next[1] =
              dynamic_update_slice(now[1], bitcast(part, stored), {block.start, scalar(i32, 0)});
        }
        return next;
      });
  return {totals[0].to(dtype), bitcast(totals[1], dtype), totals[2].to(dtype)};
}

const Lowerings lowerings{
    {"systole::linear_logits(Tensor input, Tensor weight, Tensor? bias, Tensor target, "
     "int ignore_index) -> (Tensor, Tensor)",
     linear_logits},
    {"systole::linear_logits_backward(Tensor by_picked, Tensor by_log_total, Tensor input, "
     "Tensor weight, Tensor? bias, Tensor target, Tensor log_total, bool with_weight) -> "
     "(Tensor, Tensor, Tensor)",
     linear_logits_backward},
};

}  // namespace
}  // namespace systole::lowering

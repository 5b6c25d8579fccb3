// Connectionist temporal classification (Graves et al., 2006). Probabilities are logarithms.
#include "lowering/core/pointwise.h"

namespace systole::lowering {
namespace {

Value log_sum(const Value& x, int64_t dim) {
  const Value most = amax(x, {dim}, true), shift = select(most == -kInfinity, 0, most);
  return log(sum(exp(x - shift), {dim})) + squeeze(shift, dim);
}

// Each state takes the value of the one `by` places before it.
Value shifted(const Value& x, int64_t by) {
  const int64_t size = std::abs(by);
  return narrow(pad_dim(x, -kInfinity, 1, size, size), 1, size - by, x.size(1));
}

// Of an array of [time, batch, states].
Value at_time(const Value& x, const Value& t) { return squeeze(dynamic_narrow(x, 0, t, 1), 0); }

Value with_time(const Value& x, const Value& t, const Value& entry) {
  const Value zero = zeros_like(t);
  return dynamic_update_slice(x, unsqueeze(entry, 0), {t, zero, zero});
}

// The states that an alignment passes through: a target's labels, with blanks around each.
struct Trellis {
  Trellis(const Tensor& log_probs, const Tensor& targets, const Tensor& lengths, int64_t bound,
          int64_t blank) {
    within(Domain::wide, log_probs.dtype());
    const int64_t batch = log_probs.size(1);
    require(lengths.type() == Type{i32, {2, batch}}, "lengths do not fit");
    steps = reshape(narrow(lengths, 0, 0, 1), {batch, 1});
    const Value counts = reshape(narrow(lengths, 0, 1, 1), {batch, 1});
    const Value place = iota({batch, bound}, 1),
                starts = scan(counts, 0, 0, std::plus<>()) - counts;
    const Value rows =
        targets.rank() == 2 ? Value(targets) : gather(targets, unsqueeze(starts + place, 2), {{0}});
    const Value labels =
        checked_index(select(place < counts, rows, blank), log_probs.size(2), ErrorKind::runtime);
    classes =
        bound == 0 ? full({batch, 1}, labels.dtype(), blank) : pad_dim(labels, blank, 1, 1, 1, 1);
    const Value state = iota(classes.dims(), 1);
    is_final = (state == 2 * counts) | (state == 2 * counts - 1);
    skips_blank = classes != narrow(pad_dim(classes, blank, 1, 2, 0), 1, 0, classes.size(1));
    emissions = move_dim(gather(log_probs, unsqueeze(classes, 2), by_class()), 2, 0);
  }

  // Addresses the whole time series of one class of one sample.
  static Addressing by_class() { return {{2}, {1}, {0}}; }

  Value certain(const Value& where) const {
    return select(where, 0, scalar(emissions.dtype(), -kInfinity));
  }

  // [batch, 1]
  Value steps;
  // [batch, states]. A state that `skips_blank` can also be reached from two states back.
  Value classes, is_final, skips_blank;
  // [time, batch, states]
  Value emissions;
};

Values ctc_loss(const Tensor& log_probs, const Tensor& targets, const Tensor& lengths,
                int64_t bound, int64_t blank) {
  const Trellis trellis(log_probs, targets, lengths, bound, blank);
  const Values alphas = for_loop(
      log_probs.size(0),
      {trellis.certain(iota(trellis.classes.dims(), 1) == 0), zeros_like(trellis.emissions)},
      [&](const Value& t, const Values& state) {
        const Value &before = state[0],
                    skipping = select(trellis.skips_blank, shifted(before, 2), -kInfinity);
        const Value arrived = log_sum(stack({before, shifted(before, 1), skipping}, 0), 0);
        const Value alpha =
            select(t < trellis.steps, arrived + at_time(trellis.emissions, t), before);
        return Values{alpha, with_time(state[1], t, alpha)};
      });
  return {-log_sum(select(trellis.is_final, alphas[0], -kInfinity), 1), move_dim(alphas[1], 0, 1)};
}

Value ctc_loss_backward(const Tensor& grad, const Tensor& log_probs, const Tensor& targets,
                        const Tensor& lengths, int64_t bound, int64_t blank, const Tensor& losses,
                        const Tensor& log_alpha, bool zero_infinity) {
  const Trellis trellis(log_probs, targets, lengths, bound, blank);
  const int64_t duration = log_probs.size(0);
  // Beta is the chance of finishing from a state, whose own emission it leaves out.
  const Value betas = for_loop(
      duration, {trellis.certain(trellis.is_final), zeros_like(trellis.emissions)},
      [&](const Value& i, const Values& state) {
        const Value t = duration - 1 - i, &beta = state[0];
        const Value onward = beta + at_time(trellis.emissions, t);
        const Value skipping = shifted(select(trellis.skips_blank, onward, -kInfinity), -2);
        const Value earlier = log_sum(stack({onward, shifted(onward, -1), skipping}, 0), 0);
        return Values{select(t < trellis.steps, earlier, beta), with_time(state[1], t, beta)};
      })[1];
  const Value loss = unsqueeze(losses, 1), impossible = loss == kInfinity;
  const Value visits = exp(move_dim(log_alpha, 1, 0) + betas + loss);
  // As in PyTorch, this is the gradient with respect to the logits under a log_softmax.
  const Value slope = scatter(exp(log_probs), unsqueeze(trellis.classes, 2),
                              -move_dim(visits, 0, 2), Trellis::by_class(), std::plus<>());
  return select(iota(log_probs.dims(), 0) < trellis.steps,
                select(impossible, zero_infinity ? 0 : kNaN, slope * unsqueeze(grad, 1)), 0);
}

const Lowerings lowerings{
    {"systole::ctc_loss(Tensor log_probs, Tensor targets, Tensor lengths, int bound, int blank) "
     "-> (Tensor, Tensor)",
     ctc_loss},
    {"systole::ctc_loss_backward(Tensor grad, Tensor log_probs, Tensor targets, Tensor lengths, "
     "int bound, int blank, Tensor losses, Tensor log_alpha, bool zero_infinity) -> Tensor",
     ctc_loss_backward},
};

}  // namespace
}  // namespace systole::lowering

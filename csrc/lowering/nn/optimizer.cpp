// The fused optimizer steps, and the two ops of GradScaler.
#include <cmath>

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"

namespace systole::lowering {
namespace {

// One parameter's share of a step, which is skipped where GradScaler found an overflow.
class Step {
 public:
  Step(const Tensor& parameter, const Tensor& grad, bool maximize, const Tensor& grad_scale,
       const Tensor& found_inf)
      : parameter(widen(parameter)),
        grad(widen(grad)),
        dtype_(opmath(common_float({parameter, grad}))),
        skipped_(found_inf.defined() ? number(found_inf) == 1 : Value()) {
    if (grad_scale.defined()) this->grad = store(grad, this->grad / number(grad_scale));
    if (maximize) this->grad = -this->grad;
  }

  Value number(const Tensor& x) const { return reshape(x.to(dtype_), {}); }
  // These two keep the digits that float32 would lose near 1.
  Value one_minus(const Tensor& x) const {
    return on_host({x}, dtype_, [](auto numbers) { return 1 - numbers[0]; });
  }
  Value one_minus_power(const Tensor& x, const Tensor& exponent) const {
    return -expm1(number(exponent) *
                  on_host({x}, dtype_, [](auto numbers) { return std::log(numbers[0]); }));
  }
  void add_decay(const Coefficient& decay) {
    grad = select(number(decay) == 0, grad, grad + number(decay) * parameter);
  }
  Value store(const Tensor& state, const Value& value) const {
    update(state, skipped_.defined() ? select(skipped_, state, value.to(state.dtype())) : value);
    return value;
  }

  Value parameter, grad;

 private:
  DType dtype_;
  Value skipped_;
};

template <bool kDecoupled>
Values adam(const Tensors& parameters, const Tensors& grads, const Tensors& means,
            const Tensors& squares, const Tensors& peaks, const Tensors& counts, const Tensor& lr,
            const Tensor& beta1, const Tensor& beta2, const Coefficient& decay, const Tensor& eps,
            bool amsgrad, bool maximize, const Tensor& grad_scale, const Tensor& found_inf) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    Step step(parameters[i], grads.at(i), maximize, grad_scale, found_inf);
    if (kDecoupled)
      step.parameter = step.parameter - step.number(lr) * step.number(decay) * step.parameter;
    if (!kDecoupled) step.add_decay(decay);
    const Value mean = step.store(
        means.at(i), step.number(beta1) * widen(means.at(i)) + step.one_minus(beta1) * step.grad);
    Value square = step.store(squares.at(i), step.number(beta2) * widen(squares.at(i)) +
                                                 step.one_minus(beta2) * step.grad * step.grad);
    if (amsgrad) square = step.store(peaks.at(i), maximum(widen(peaks.at(i)), square));
    const Value rate = step.number(lr) / step.one_minus_power(beta1, counts.at(i));
    const Value spread =
        sqrt(square) / sqrt(step.one_minus_power(beta2, counts[i])) + step.number(eps);
    step.store(parameters[i], forms().in_one_loop(step.parameter - rate * mean / spread));
  }
  return {};
}

Values sgd(const Tensors& parameters, const Tensors& grads, const Tensors& velocities,
           const Coefficient& decay, const Tensor& momentum, const Tensor& lr,
           const Tensor& dampening, bool nesterov, bool maximize, bool is_first_step,
           const Tensor& grad_scale, const Tensor& found_inf) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    Step step(parameters[i], grads.at(i), maximize, grad_scale, found_inf);
    step.add_decay(decay);
    if (!velocities.empty()) {
      const Value carried =
          step.number(momentum) * widen(velocities.at(i)) + step.one_minus(dampening) * step.grad;
      const Value velocity = step.store(velocities[i], is_first_step ? step.grad : carried);
      step.grad = nesterov ? step.grad + step.number(momentum) * velocity : velocity;
    }
    step.store(parameters[i], step.parameter - step.number(lr) * step.grad);
  }
  return {};
}

Values adagrad(const Tensors& parameters, const Tensors& grads, const Tensors& totals,
               const Tensors& counts, const Tensor& lr, const Tensor& lr_decay,
               const Coefficient& decay, const Tensor& eps, bool maximize, const Tensor& grad_scale,
               const Tensor& found_inf) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    Step step(parameters[i], grads.at(i), maximize, grad_scale, found_inf);
    step.add_decay(decay);
    const Value total = step.store(totals.at(i), widen(totals.at(i)) + step.grad * step.grad);
    const Value rate =
        step.number(lr) / (1 + (step.number(counts.at(i)) - 1) * step.number(lr_decay));
    step.store(parameters[i], step.parameter - rate * step.grad / (sqrt(total) + step.number(eps)));
  }
  return {};
}

Values unscale(const Tensors& grads, const Tensor& found_inf, const Tensor& inverse_scale) {
  Value found = scalar(pred, 0);
  for (const Tensor& grad : grads) {
    found = found | any(~is_finite(widen(grad)));
    update(grad, widen(grad) * reshape(inverse_scale.to(opmath(common_float({grad}))), {}));
  }
  update(found_inf, select(found, 1, found_inf));
  return {};
}

Value update_scale(const Tensor& scale, const Tensor& streak, const Tensor& found_inf,
                   const Tensor& growth, const Tensor& backoff, int64_t interval) {
  const Value overflowed = reshape(found_inf, {}) != 0, due = reshape(streak, {}) + 1 == interval;
  const Value grown = scale * growth.to(scale.dtype());
  update(streak, select(overflowed | due, 0, streak + 1));
  return select(overflowed, scale * backoff.to(scale.dtype()),
                select(due & is_finite(grown), grown, scale));
}

const Lowerings lowerings{
    {"_fused_adam_", adam<false>},
    {"_fused_adam_.tensor_lr", adam<false>},
    {"_fused_adamw_", adam<true>},
    {"_fused_adamw_.tensor_lr", adam<true>},
    {"_fused_sgd_", sgd},
    {"_fused_sgd_.tensor_lr", sgd},
    {"_fused_adagrad_", adagrad},
    {"_fused_adagrad_.tensor_lr", adagrad},
    {"_amp_foreach_non_finite_check_and_unscale_", unscale},
    {"_amp_update_scale_", update_scale},
};

}  // namespace
}  // namespace systole::lowering

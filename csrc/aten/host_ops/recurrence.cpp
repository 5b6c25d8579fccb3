// Autograd's view of the loops in lowering/nn/recurrence.cpp.
#include "aten/host_ops/recurrence.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "aten/dispatch/kernel.h"

namespace systole::aten {
namespace {

using Tensors = std::vector<at::Tensor>;
using MaybeTensor = std::optional<at::Tensor>;
using torch::autograd::AutogradContext;
using enum Recurrence::Operand;

MaybeTensor maybe(const at::Tensor& tensor) { return tensor.defined() ? tensor : MaybeTensor(); }

Tensors state_in(const Tensors& operands) {
  if (operands[kCell].defined()) return {operands[kHidden], operands[kCell]};
  return {operands[kHidden]};
}

at::Tensor from_input(const Tensors& operands) {
  return at::linear(operands[kInput], operands[kInputWeight], maybe(operands[kInputBias]));
}

Tensors run_loop(const Recurrence& layer, const Tensors& operands, bool saves) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call_op("systole::recurrence",
                 {from_input(operands), state_in(operands), operands[kHiddenWeight],
                  maybe(operands[kHiddenBias]), maybe(operands[kProjection]),
                  maybe(layer.device_batch_sizes), layer.kind, layer.reverse, saves})[0]
      .toTensorVector();
}

Tensors one_step(const std::string& kind, const at::Tensor& product, const Tensors& state,
                 const Tensors& operands) {
  const at::Tensor from_hidden =
      at::linear(state[0], operands[kHiddenWeight], maybe(operands[kHiddenBias]));
  if (kind == "gru") {
    const Tensors x = product.chunk(3, 1), h = from_hidden.chunk(3, 1);
    const at::Tensor fresh = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
    return {fresh + (x[1] + h[1]).sigmoid() * (state[0] - fresh)};
  }
  const at::Tensor sums = product + from_hidden;
  if (kind != "lstm") return {kind == "rnn_tanh" ? sums.tanh() : sums.relu()};
  const Tensors raw = sums.chunk(4, 1);
  const at::Tensor cell = raw[1].sigmoid() * state[1] + raw[0].sigmoid() * raw[2].tanh();
  const at::Tensor hidden = raw[3].sigmoid() * cell.tanh(), &projection = operands[kProjection];
  return {projection.defined() ? at::linear(hidden, projection) : hidden, cell};
}

// The loop's results from plain ops, which have derivatives of every order.
Tensors unrolled(const Recurrence& layer, const Tensors& operands) {
  const at::Tensor& sizes = layer.batch_sizes;
  Tensors steps = sizes.defined()
                      ? from_input(operands).split_with_sizes(
                            {sizes.const_data_ptr<int64_t>(), static_cast<size_t>(sizes.numel())})
                      : from_input(operands).unbind();
  Tensors state = state_in(operands);
  for (size_t round = 0; round < steps.size(); ++round) {
    at::Tensor& step = steps[layer.reverse ? steps.size() - 1 - round : round];
    const int64_t rows = step.size(0);
    Tensors live;
    for (const at::Tensor& part : state) live.push_back(part.slice(0, 0, rows));
    live = one_step(layer.kind, step, live, operands);
    for (size_t i = 0; i < state.size(); ++i)
      state[i] = rows == state[i].size(0) ? live[i] : at::cat({live[i], state[i].slice(0, rows)});
    step = live[0];
  }
  state.push_back(sizes.defined() ? at::cat(steps) : at::stack(steps));
  return state;
}

Tensors unrolled_gradients(const Recurrence& layer, Tensors operands, const Tensors& grads) {
  const bool keeps_graph = at::GradMode::is_enabled();
  const at::AutoGradMode with_grad(true);
  Tensors wanted;
  for (at::Tensor& operand : operands) {
    // One operand may be computed from another. No gradient passes between their aliases.
    if (operand.defined() && operand.requires_grad()) wanted.push_back(operand = operand.alias());
  }
  const Tensors found =
      torch::autograd::grad(unrolled(layer, operands), wanted, grads, keeps_graph, keeps_graph);
  auto next = found.begin();
  for (at::Tensor& operand : operands)
    operand = operand.defined() && operand.requires_grad() ? *next++ : at::Tensor();
  return operands;
}

Tensors loop_gradients(const Recurrence& layer, const Tensors& operands, const Tensors& saved,
                       const Tensors& grads) {
  const Tensors found = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call_op("systole::recurrence_backward",
                   {grads.back(), Tensors(grads.begin(), grads.end() - 1), saved,
                    operands[kHiddenWeight], maybe(operands[kProjection]),
                    maybe(layer.device_batch_sizes), layer.kind, layer.reverse})[0]
        .toTensorVector();
  }();
  const auto is_wanted = [&](Recurrence::Operand i) {
    return operands[i].defined() && operands[i].requires_grad();
  };
  const auto rows = [](const at::Tensor& sequence) { return sequence.flatten(0, -2); };
  Tensors result(kOperandCount);
  result[kHidden] = found[0];
  if (operands[kCell].defined()) result[kCell] = found[1];
  // Those of the two products, which differ only in a GRU.
  const at::Tensor by_input = rows(found[grads.size() - 1]);
  const at::Tensor by_hidden = layer.kind == "gru" ? rows(found.back()) : by_input;
  if (is_wanted(kInput))
    result[kInput] = by_input.mm(operands[kInputWeight]).view_symint(operands[kInput].sym_sizes());
  if (is_wanted(kInputWeight)) result[kInputWeight] = by_input.t().mm(rows(operands[kInput]));
  if (is_wanted(kHiddenWeight)) result[kHiddenWeight] = by_hidden.t().mm(rows(saved[0]));
  if (is_wanted(kInputBias)) result[kInputBias] = by_input.sum(0);
  if (is_wanted(kHiddenBias)) result[kHiddenBias] = by_hidden.sum(0);
  if (is_wanted(kProjection)) result[kProjection] = rows(found[3]).t().mm(rows(found[4]));
  return result;
}

struct RecurrenceLoop : torch::autograd::Function<RecurrenceLoop> {
  // An operand that is not there gets no edge in the graph, but still a place among the gradients.
  static Tensors forward(AutogradContext* context, const at::Tensor& input,
                         const at::Tensor& hidden, const MaybeTensor& cell,
                         const at::Tensor& input_weight, const at::Tensor& hidden_weight,
                         const MaybeTensor& input_bias, const MaybeTensor& hidden_bias,
                         const MaybeTensor& projection, const Recurrence& layer) {
    const at::Tensor none;
    Tensors kept{input,
                 hidden,
                 cell.value_or(none),
                 input_weight,
                 hidden_weight,
                 input_bias.value_or(none),
                 hidden_bias.value_or(none),
                 projection.value_or(none)};
    Tensors results = run_loop(layer, kept, true);
    const auto saved = results.begin() + (cell ? 3 : 2);
    kept.insert(kept.end(), {layer.batch_sizes, layer.device_batch_sizes});
    kept.insert(kept.end(), saved, results.end());
    context->save_for_backward(kept);
    context->saved_data["kind"] = layer.kind;
    context->saved_data["reverse"] = layer.reverse;
    return {results.begin(), saved};
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    const Tensors kept = context->get_saved_variables();
    const auto sizes = kept.begin() + kOperandCount;
    const Recurrence layer{context->saved_data["kind"].toStringRef(),
                           context->saved_data["reverse"].toBool(), sizes[0], sizes[1]};
    const Tensors operands(kept.begin(), sizes);
    Tensors result = at::GradMode::is_enabled() || std::ranges::any_of(grads, needs_plain_ops)
                         ? unrolled_gradients(layer, operands, grads)
                         : loop_gradients(layer, operands, {sizes + 2, kept.end()}, grads);
    result.emplace_back();
    return result;
  }
};

// The results' sizes, for tracing.
Tensors unwritten(at::TensorList state, const at::Tensor& like,
                  const std::vector<c10::SymInt>& widths) {
  Tensors results;
  for (const at::Tensor& part : state) results.push_back(part.new_empty_symint(part.sym_sizes()));
  std::vector<c10::SymInt> sizes = like.sym_sizes().vec();
  for (const c10::SymInt& width : widths) {
    sizes.back() = width;
    results.push_back(like.new_empty_symint(sizes));
  }
  return results;
}

Tensors traced_forward(const at::Tensor& product, at::TensorList state, const at::Tensor& weight,
                       const MaybeTensor& /*bias*/, const MaybeTensor& /*projection*/,
                       const MaybeTensor& /*batch_sizes*/, std::string_view kind, bool /*reverse*/,
                       bool saves) {
  std::vector widths{state[0].sym_size(1)};
  if (saves) widths.insert(widths.end(), {state[0].sym_size(1), weight.sym_size(0)});
  if (saves && (kind == "lstm" || kind == "gru")) widths.push_back(state.back().sym_size(1));
  return unwritten(state, product, widths);
}

Tensors traced_backward(const at::Tensor& by_output, at::TensorList by_state,
                        at::TensorList /*saved*/, const at::Tensor& weight,
                        const MaybeTensor& projection, const MaybeTensor& /*batch_sizes*/,
                        std::string_view kind, bool /*reverse*/) {
  std::vector widths(kind == "gru" ? 2 : 1, weight.sym_size(0));
  if (projection) widths.insert(widths.end(), {projection->sym_size(0), projection->sym_size(1)});
  return unwritten(by_state, by_output, widths);
}

TORCH_LIBRARY_IMPL(systole, Meta, m) {
  m.impl("recurrence", traced_forward);
  m.impl("recurrence_backward", traced_backward);
}

}  // namespace

Tensors Recurrence::operator()(const Tensors& operands) const {
  const auto needs_grad = [](const at::Tensor& x) { return x.defined() && x.requires_grad(); };
  if (!at::GradMode::is_enabled() || std::ranges::none_of(operands, needs_grad))
    return run_loop(*this, operands, false);
  return RecurrenceLoop::apply(operands[kInput], operands[kHidden], maybe(operands[kCell]),
                               operands[kInputWeight], operands[kHiddenWeight],
                               maybe(operands[kInputBias]), maybe(operands[kHiddenBias]),
                               maybe(operands[kProjection]), *this);
}

bool needs_plain_ops(const at::Tensor& tensor) {
  using c10::DispatchKey;
  const c10::DispatchKeySet keys = tensor.key_set();
  // The subclasses of torch.compile and torch.export take any op.
  const bool is_traced =
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value();
  return keys.has(DispatchKey::Batched) || keys.has(DispatchKey::FuncTorchBatched) ||
         keys.has(DispatchKey::FuncTorchGradWrapper) ||
         (keys.has(DispatchKey::Python) && !is_traced) || tensor._fw_grad(0).defined();
}

}  // namespace systole::aten

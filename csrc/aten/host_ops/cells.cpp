// PyTorch sends an accelerator's LSTM and GRU cells to fused ops, which have no rules for
// forward-mode derivatives or for torch.func, and no kernel for a program that is exported to the
// CPU. So there, and in any trace, the cells are made of plain ops.
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "aten/host_ops/recurrence.h"

namespace systole::aten {
namespace {

using Tensors = std::vector<at::Tensor>;
// From the two products, with their biases, and the state. The last result is backward's workspace.
using Cell = Tensors (*)(const at::Tensor& from_input, const at::Tensor& from_hidden,
                         const at::Tensor& state);

Tensors lstm_cell(const at::Tensor& from_input, const at::Tensor& from_hidden,
                  const at::Tensor& cell) {
  const Tensors gates = (from_input + from_hidden).chunk(4, 1);
  const at::Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, at::Tensor()};
}

Tensors gru_cell(const at::Tensor& from_input, const at::Tensor& from_hidden,
                 const at::Tensor& hidden) {
  const Tensors x = from_input.chunk(3, 1), h = from_hidden.chunk(3, 1);
  const at::Tensor fresh = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {fresh + (x[1] + h[1]).sigmoid() * (hidden - fresh), at::Tensor()};
}

template <Cell kCell>
void run_cell(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr size_t kArguments = 5;
  Tensors given;
  for (const c10::IValue& value : torch::jit::last(*stack, kArguments))
    given.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
  const auto needs_parts = [](const at::Tensor& x) {
    return x.defined() && (needs_plain_ops(x) || x.key_set().has(c10::DispatchKey::Python) ||
                           x.key_set().has(c10::DispatchKey::Functionalize));
  };
  if (std::ranges::none_of(given, needs_parts))
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  torch::jit::drop(*stack, kArguments);
  const auto biased = [&](int i) {
    return given[i + 3].defined() ? given[i] + given[i + 3] : given[i];
  };
  for (const at::Tensor& result : kCell(biased(0), biased(1), given[2]))
    stack->emplace_back(result);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  using torch::CppFunction;
  m.impl("_thnn_fused_lstm_cell", CppFunction::makeFromBoxedFunction<run_cell<lstm_cell>>());
  m.impl("_thnn_fused_gru_cell", CppFunction::makeFromBoxedFunction<run_cell<gru_cell>>());
}

}  // namespace
}  // namespace systole::aten

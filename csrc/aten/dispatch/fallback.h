#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace systole::aten {

// Applies `move` to each tensor in `value`, inside lists too.
template <class Move>
c10::IValue map_tensors(const c10::IValue& value, const Move& move) {
  if (value.isTensor()) return value.toTensor().defined() ? move(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, move));
  return list;
}

// Runs the op on the CPU, on copies of its tensors. `reason` says why XLA cannot. If the lowering
// `is_broken`, the CPU only gets to reject the arguments, and otherwise this is an internal error.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack& stack, const std::string& reason,
               bool is_broken = false);

// Counts work that the CPU did, and warns or raises as TORCH_TPU_FALLBACK says.
void report_fallback(const std::string& op, const std::string& reason);

// PyTorch's CPU kernels for `convolution_overrideable` and its backward only raise "not
// implemented". With real ones, a convolution that we refuse falls back, or raises the CPU's own
// error, like any other op.
void register_cpu_convolutions();

}  // namespace systole::aten

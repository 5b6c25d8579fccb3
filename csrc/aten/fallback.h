#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace systole::aten {

// Runs the op on the CPU, on copies of its tensors. `reason` says why XLA cannot.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack& stack, const std::string& reason);

// Counts work that the CPU did, and warns or raises as TORCH_TPU_FALLBACK says.
void report_fallback(const std::string& op, const std::string& reason);

}  // namespace systole::aten

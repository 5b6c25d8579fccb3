#pragma once

#include <ATen/core/function_schema.h>

#include <functional>

// The warnings of PyTorch's CPU kernels, and their refusals in deterministic mode.
namespace systole::aten {

using Warning = std::function<void()>;

// Gives the warning now. A capture keeps it instead, and gives it at each call.
void warn(Warning warning);

// Looks at a call's arguments, and warns if the CPU would.
using WarningRule = void (*)(const c10::FunctionSchema&, c10::ArrayRef<c10::IValue>);
// Null for an op that never warns.
WarningRule warning_rule(const c10::FunctionSchema& schema);

// Resizes the `out` of the op of this name, with PyTorch's warning if that op gives it.
void resize_out(std::string_view op, const at::Tensor& out, c10::IntArrayRef sizes);

}  // namespace systole::aten

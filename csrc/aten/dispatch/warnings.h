#pragma once

#include <functional>

#include "aten/dispatch/kernel.h"

// The warnings of PyTorch's CPU kernels, and their refusals in deterministic mode.
namespace systole::aten {

using Warning = std::function<void()>;

// Gives the warning now. A capture keeps it instead, and gives it at each call.
void warn(Warning warning);

// Looks at a call's arguments, and warns if the CPU would.
using WarningRule = void (*)(const c10::FunctionSchema&, c10::ArrayRef<c10::IValue>);
// Null for an op that never warns.
WarningRule warning_rule(const c10::FunctionSchema& schema);

// The kernel of an op that has such a rule. Others then pay nothing for it.
class WarningKernel final : public c10::OperatorKernel {
 public:
  WarningKernel(const c10::FunctionSchema& schema, const lowering::Lowering& lowering)
      : kernel_(schema, lowering), rule_(warning_rule(schema)) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const;

 private:
  Kernel kernel_;
  WarningRule rule_;
};

// Resizes the `out` of the op of this name, with PyTorch's warning if that op gives it.
void resize_out(std::string_view op, const at::Tensor& out, c10::IntArrayRef sizes);

}  // namespace systole::aten

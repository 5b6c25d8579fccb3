#pragma once

#include "aten/dispatch/kernel.h"

namespace systole::aten {

// Runs a fused optimizer's kernel on one parameter at a time, so that layers can share a program.
class TensorByTensor : public c10::OperatorKernel {
 public:
  TensorByTensor(const c10::FunctionSchema& schema, const lowering::Lowering& lowering)
      : kernel_(schema, lowering) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const;

 private:
  Kernel kernel_;
};

void register_foreach();

}  // namespace systole::aten

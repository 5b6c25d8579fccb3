#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "aten/dispatch/signature.h"
#include "aten/dispatch/warnings.h"

namespace systole::aten {

// The one kernel behind every lowered op.
class Kernel final : public c10::OperatorKernel {
 public:
  Kernel(const c10::FunctionSchema& schema, const lowering::Lowering& lowering);
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const;

 private:
  void check_overlap(const Call& call) const;

  // Tapes point to its name, and may outlive the kernel at exit.
  const Signature& signature_;
  WarningRule warning_rule_;
  bool fills_;
  // The arguments that are a model's running state, and the most bytes that each may then have.
  std::vector<std::pair<size_t, int64_t>> running_state_;
};

// Registers every lowering, with its in-place and `out=` forms.
void register_lowerings();
// Entries of the tables that could not be registered. Their ops fall back.
const std::vector<std::string>& registration_problems();

// Calls an op by name ("systole::arange_"), and returns its results.
torch::jit::Stack call_op(const char* name, torch::jit::Stack arguments);

}  // namespace systole::aten

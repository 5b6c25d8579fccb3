#pragma once

#include "aten/signature.h"
#include "aten/storage.h"

// What only Debug mode does.
namespace systole::aten {

bool has_nan_number(const Call& call);

// Records a check that fails if the node's results have a NaN and its inputs had none. No value
// depends on the check, so the results stay readable.
void record_nan_check(Recorder& recorder, const graph::Op& op, const hlo::Fragment& fragment,
                      std::span<const graph::Slot> inputs, graph::Slot first_result);

// Puts back what an op overwrote, if the op raises.
class Rollback {
 public:
  explicit Rollback(graph::Device& device) : device_(device) {}
  ~Rollback();
  Rollback(const Rollback&) = delete;
  Rollback& operator=(const Rollback&) = delete;

  // Call under the device's lock.
  void remember(const at::Tensor& tensor);

 private:
  graph::Device& device_;
  int exceptions_ = std::uncaught_exceptions();
  std::vector<std::pair<Allocation*, graph::ArrayPtr>> saved_;
};

}  // namespace systole::aten

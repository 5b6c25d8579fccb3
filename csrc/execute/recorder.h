#pragma once

#include "execute/scheduler.h"

namespace systole::execute {

// A device's open tape. At a cut it pads and divides the tape, and hands the parts to the
// scheduler. The device's lock guards it, but for `is_full` and `note_upload`.
class Recorder {
 public:
  Recorder(DeviceResources& device, Scheduler& scheduler, Memos& memos)
      : device_(device), scheduler_(scheduler), bounder_(memos) {}

  Tape& tape() const { return *tape_; }
  dynamic::Bounder& bounder() { return bounder_; }
  // For the next ops. Those that were recorded under other settings are cut off.
  void use_settings(const TapeSettings& settings);
  // Call before the node is added. It stands for `weight` ops.
  void count_node(const Op& op, int64_t weight);
  // It launches nothing.
  void cut(Cut cut);

  bool is_full() const { return is_full_.load(std::memory_order_relaxed); }
  void note_upload(int64_t bytes) { recently_uploaded_bytes_ += bytes; }

 private:
  DeviceResources& device_;
  Scheduler& scheduler_;
  std::unique_ptr<Tape> tape_ = std::make_unique<Tape>();
  CutPolicy policy_;
  dynamic::Bounder bounder_;
  std::atomic<bool> is_full_ = false;
  std::atomic<int64_t> recently_uploaded_bytes_ = 0;
};

}  // namespace systole::execute

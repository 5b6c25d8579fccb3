#pragma once

#include "execute/repadder.h"
#include "trace/arranger.h"

namespace systole::execute {

// A place in a device's order: its last job before some moment. Empty while the ops from before
// that moment are still on the open tape.
using Milestone = std::shared_ptr<const std::optional<JobId>>;

// A device's open tape. At a cut it pads and divides the tape, and queues the parts. The device's
// lock guards it, but for `is_full`.
class Recorder {
 public:
  Recorder(DeviceResources& device, JobQueue& queue, Repadder& repadder, Memos& memos)
      : device_(device),
        queue_(queue),
        repadder_(repadder),
        memos_(memos),
        own_bounder_(memos),
        shared_bounder_(memos) {}

  Tape& tape() const { return *tape_; }
  dynamic::Bounder& bounder() { return in_spmd_region() ? shared_bounder_ : own_bounder_; }
  bool in_spmd_region() const { return spmd_depths.at(device_.index) > 0; }
  void forget_sizes() {
    own_bounder_.forget();
    shared_bounder_.forget();
    arranger_.forget();
    repadder_.forget_sizes();
  }
  // For the next ops. Those that were recorded under other settings are cut off.
  void use_settings(const TapeSettings& settings);
  // Call before the node is added. It stands for `weight` ops.
  void count_node(const Op& op, const hlo::Fragment& fragment, int64_t weight);
  void note_upload(int64_t bytes);
  // It launches nothing, and keeps the lock.
  void cut(Cut cut);
  // For this moment. It cuts nothing.
  Milestone milestone();

  bool is_full() const { return is_full_.load(std::memory_order_relaxed); }

 private:
  bool has_layers_to_send() const;
  std::optional<Error> queue_parts(Cut cut);
  void queue_arranged(std::unique_ptr<Tape> tape, Cut cut, Departures departures);

  DeviceResources& device_;
  JobQueue& queue_;
  Repadder& repadder_;
  Memos& memos_;
  std::unique_ptr<Tape> tape_ = std::make_unique<Tape>();
  CutPolicy policy_;
  DepartureFinder departures_;
  Arranger arranger_;
  // The second is for the tapes of `spmd_safe` regions, and so has the same history on all ranks.
  dynamic::Bounder own_bounder_, shared_bounder_;
  std::atomic<bool> is_full_ = false;
  bool has_compiled_graph_ = false;
  // Since the last cut, and since the tape's uploads were last added up.
  int64_t uploaded_bytes_ = 0, recently_uploaded_bytes_ = 0;
  std::shared_ptr<std::optional<JobId>> open_milestone_;
};

}  // namespace systole::execute

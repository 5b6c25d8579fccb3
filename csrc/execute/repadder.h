#pragma once

#include <deque>

#include "dynamic/bounder.h"
#include "execute/transfers.h"

namespace systole::execute {

// Changes the padding of arrays.
//
// A program does it for one array at a time, and serves all sizes under the same bounds. But an
// upload has its exact size, for which that would take a compile each time. So the host keeps its
// own copy of recent uploads that may need padding, and sends that again. Only if older ones keep
// coming, as from a data set that lies on the device, does it fetch them. The device's lock guards
// it.
class Repadder {
 public:
  Repadder(JobQueue& queue, Transfers& transfers, FailureLog& failures, Memos& memos)
      : queue_(queue), transfers_(transfers), failures_(failures), memos_(memos) {}

  bool wants_host_copy(const Type& type) const;
  void keep_host_copy(const ArrayPtr& array, Transfers::Bytes elements);
  void forget_sizes();
  // Adds the jobs for them. This comes before a tape is divided, since it moves the arrays' slots.
  void queue(const std::vector<dynamic::Repadding>& repaddings, const TapeSettings& settings,
             Cut cut);

 private:
  void note_ragged(const Type& type, const padding::Layout& layout);
  void queue_program(const dynamic::Repadding& change, const TapeSettings& settings, Cut cut);

  JobQueue& queue_;
  Transfers& transfers_;
  FailureLog& failures_;
  Memos& memos_;
  // Oldest first, with their bytes. They count until their turn to go, even if the array has gone
  // sooner: when that happens depends on the device.
  std::deque<std::pair<std::weak_ptr<Array>, int64_t>> host_copies_;
  int64_t host_bytes_ = 0;
  // The types of large uploads that have needed padding, with -1 for each size that varies.
  std::deque<Type> ragged_;
  // How many uploads a program has padded, for want of a copy.
  int64_t padded_by_program_ = 0;
};

}  // namespace systole::execute

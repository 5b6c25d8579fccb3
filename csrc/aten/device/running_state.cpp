#include "aten/device/running_state.h"

#include <algorithm>

#include "aten/device/snapshot.h"

namespace systole::aten {

void mark_running_state(const at::Tensor& tensor, int64_t most_bytes) {
  if (!has_allocation(tensor) || trace::context.capture != nullptr) return;
  Allocation& allocation = Place(tensor).allocation;
  const DeviceLock lock(*allocation.device);
  if (allocation.bytes <= most_bytes) allocation.is_running_state = true;
}

void keep_running_state(const DeviceLock& lock, Allocation& allocation) {
  recover_running_state(lock, allocation);
  const trace::ArrayPtr& array = allocation.array;
  if (!array) return;
  // Keeping every value that a loop makes would turn each into a result of its program.
  if (!array->is_on_open_tape() || allocation.earlier.empty()) allocation.earlier.push_back(array);
}

void recover_running_state(const DeviceLock& lock, Allocation& allocation) {
  const auto is_reported = [](const trace::FailurePtr& one) { return one->reported.load(); };
  std::vector<trace::ArrayPtr>& earlier = allocation.earlier;
  while (!earlier.empty() && lock.failures().has_failed(*allocation.array) &&
         std::ranges::any_of(allocation.array->errors->failures, is_reported)) {
    allocation.array = std::move(earlier.back());
    earlier.pop_back();
  }
  // Nothing before a sound array is needed again.
  const auto is_sound = [&](const trace::ArrayPtr& array) { return lock.is_sound(*array); };
  if (earlier.empty() || is_sound(allocation.array)) return earlier.clear();
  const auto last_sound = std::find_if(earlier.rbegin(), earlier.rend(), is_sound);
  if (last_sound != earlier.rend()) earlier.erase(earlier.begin(), std::prev(last_sound.base()));
}

}  // namespace systole::aten

#pragma once

#include "base/memo.h"
#include "execute/memory.h"

namespace systole::execute {

// The vectors of scalars that recent launches took, so that one that comes again is not uploaded
// again. Only the thread that is launching uses it, with no lock held.
class ScalarBuffers {
 public:
  explicit ScalarBuffers(const DeviceResources& device) : device_(device) {}

  pjrt::Upload holding(const std::vector<int32_t>& words);

 private:
  const DeviceResources& device_;
  Memo recent_{kBudgetBytes};
  CacheKey key_;

  static constexpr int64_t kBudgetBytes = 2048 * Memo::kBytesPerEntry;
};

}  // namespace systole::execute

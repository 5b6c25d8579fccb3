#include "dynamic/list_lengths.h"

#include <algorithm>
#include <set>

#include "dynamic/thresholds.h"

namespace systole::dynamic {

bool ListLengths::observe(uint64_t kind, int64_t length) {
  if (recent_.size() >= kMostEntries) recent_.clear();
  std::deque<int64_t>& lengths = recent_[{lists_on_tape_++, kind}];
  if (lengths.size() == kRecentLists) lengths.pop_front();
  lengths.push_back(length);
  return std::ranges::count(lengths, length) < kFrequentListLength &&
         std::set(lengths.begin(), lengths.end()).size() >= kLeastListLengths;
}

}  // namespace systole::dynamic

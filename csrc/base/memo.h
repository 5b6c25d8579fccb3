#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/hash.h"

namespace systole {

// A thread-safe cache that stays bounded by keeping two generations of entries: a hit costs no
// bookkeeping, and what went unused for a whole generation is dropped.
template <class T>
class Memo {
 public:
  explicit Memo(size_t generation_size) : generation_size_(generation_size) {}

  // `make` runs outside the lock.
  template <class Make>
  std::shared_ptr<const T> get(std::span<const int64_t> key, const Make& make) {
    std::shared_ptr<const T> entry;
    {
      const std::lock_guard lock(mutex_);
      if (auto found = young_.find(key); found != young_.end()) return found->second;
      if (auto found = old_.find(key); found != old_.end()) entry = found->second;
    }
    if (!entry) entry = make();
    const std::lock_guard lock(mutex_);
    if (young_.size() >= generation_size_) old_ = std::exchange(young_, {});
    young_.emplace(std::vector<int64_t>(key.begin(), key.end()), entry);
    return entry;
  }

 private:
  using Map =
      std::unordered_map<std::vector<int64_t>, std::shared_ptr<const T>, WordsHash, WordsEqual>;
  size_t generation_size_;
  std::mutex mutex_;
  Map young_, old_;
};

}  // namespace systole

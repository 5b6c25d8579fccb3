#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "base/cache_key.h"

namespace systole {

// A thread-safe cache with a budget in bytes. It keeps two generations of entries, so a hit costs
// no bookkeeping, and what went unused for a whole generation is dropped. It exceeds the budget
// only for an entry that alone takes half of it.
class Memo {
 public:
  // Each entry counts for this much beside its value, for its many small allocations.
  static constexpr int64_t kBytesPerEntry = 4 << 10;

  explicit Memo(int64_t budget_bytes) : budget_(budget_bytes) {}

  // Null if it has none.
  std::shared_ptr<const void> find(KeyView key);
  void add(KeyView key, std::shared_ptr<const void> value, int64_t value_bytes);
  void clear();

 private:
  struct Entry {
    std::shared_ptr<const void> value;
    int64_t bytes;
  };
  struct Generation {
    std::unordered_map<std::vector<int64_t>, Entry, KeyHash, KeyEqual> entries;
    int64_t bytes = 0;
  };

  void add_young(KeyView key, Entry entry);

  const int64_t budget_;
  std::mutex mutex_;
  Generation young_, old_;
};

// One memo for each declared kind of value. The runtime owns the process's.
class Memos {
 public:
  // Declare these at namespace scope, so that they all exist before any Memos does.
  template <class T>
  struct Kind {
    Kind(int64_t budget_bytes, int64_t (*bytes_of)(const T&))
        : index(declare(budget_bytes)), bytes_of(bytes_of) {}
    size_t index;
    int64_t (*bytes_of)(const T&);
  };

  Memos();

  // `make` runs outside the lock.
  template <class T, class Storage, class Make>
  std::shared_ptr<const T> get(const Kind<T>& kind, const BasicCacheKey<Storage>& key,
                               const Make& make) {
    Memo& memo = *memos_[kind.index];
    if (auto found = memo.find(key.view()))
      return std::static_pointer_cast<const T>(std::move(found));
    std::shared_ptr<const T> made = make();
    memo.add(key.view(), made, kind.bytes_of(*made));
    return made;
  }
  void clear();

 private:
  static size_t declare(int64_t budget_bytes);

  std::vector<std::unique_ptr<Memo>> memos_;
};

}  // namespace systole

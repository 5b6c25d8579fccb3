#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/type.h"

namespace systole {

using KeyView = std::span<const int64_t>;

// All that a cached value depends on, as integers. `Storage` lets a hot path keep them on the
// stack.
template <class Storage>
class BasicCacheKey {
 public:
  template <class... Parts>
  static BasicCacheKey of(const Parts&... parts) {
    BasicCacheKey key;
    key.add(parts...);
    return key;
  }

  // Takes integers, enums, types and ranges of integers. A range does not bring its length, so add
  // that too unless the rest of the key implies it.
  template <class... Parts>
  void add(const Parts&... parts) {
    (add_one(parts), ...);
  }
  void clear() { numbers_.clear(); }
  KeyView view() const { return {numbers_.data(), numbers_.size()}; }

 private:
  void add_one(const Type& type) { add(type.dtype, type.dims.size(), type.dims); }
  template <class Part>
  void add_one(const Part& part) {
    if constexpr (requires { part.begin(); }) {
      numbers_.insert(numbers_.end(), part.begin(), part.end());
    } else {
      numbers_.push_back(static_cast<int64_t>(part));
    }
  }

  Storage numbers_;
};
using CacheKey = BasicCacheKey<std::vector<int64_t>>;

// For hash tables whose keys are compared in full.
struct KeyHash {
  using is_transparent = void;
  size_t operator()(KeyView key) const {
    uint64_t hash = key.size();
    for (int64_t number : key) {
      hash = (hash ^ static_cast<uint64_t>(number)) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 32;
    }
    return hash;
  }
};

struct KeyEqual {
  using is_transparent = void;
  bool operator()(KeyView a, KeyView b) const {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
};

}  // namespace systole

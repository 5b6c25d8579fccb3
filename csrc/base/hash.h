#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace systole {

// For hash tables whose keys are compared in full.
struct WordsHash {
  using is_transparent = void;
  size_t operator()(std::span<const int64_t> words) const {
    uint64_t hash = words.size();
    for (int64_t word : words) {
      hash = (hash ^ static_cast<uint64_t>(word)) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 32;
    }
    return hash;
  }
};

struct WordsEqual {
  using is_transparent = void;
  bool operator()(std::span<const int64_t> a, std::span<const int64_t> b) const {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
};

}  // namespace systole

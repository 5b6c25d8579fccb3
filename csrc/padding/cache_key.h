#pragma once

#include "hlo/fragment.h"

namespace systole::padding {

// Identifies something that is derived from a fragment: its digest, and then the other inputs.
class CacheKey {
 public:
  explicit CacheKey(const hlo::Fragment& fragment)
      : words_(fragment.digest.begin(), fragment.digest.end()) {}

  template <class... Words>
  CacheKey& add(Words... words) {
    words_.insert(words_.end(), {static_cast<int64_t>(words)...});
    return *this;
  }

  // The length comes first, so that two lists in a row cannot run into each other.
  template <class List>
  CacheKey& add_list(const List& list) {
    add(list.size());
    words_.insert(words_.end(), list.begin(), list.end());
    return *this;
  }

  std::span<const int64_t> words() const { return words_; }

 private:
  std::vector<int64_t> words_;
};

}  // namespace systole::padding

#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

namespace systole::target::cpu {

// Host memory in huge pages, which stays mapped for a while after it is freed.
class Arena {
 public:
  static constexpr size_t kAlignment = 64;

  // Takes address space only. If there is none, the arena is empty.
  explicit Arena(size_t capacity);

  // Null if there is no room.
  void* allocate(size_t size);
  bool owns(const void* block) const { return block >= base_ && block < base_ + capacity_; }
  void release(void* block);

 private:
  void return_pages();

  std::byte* base_ = nullptr;
  size_t capacity_ = 0;
  std::mutex mutex_;
  // Sizes by offset.
  std::map<size_t, size_t> free_;
  std::unordered_map<size_t, size_t> used_;
  std::vector<bool> resident_;
  size_t used_bytes_ = 0, resident_bytes_ = 0;
};

}  // namespace systole::target::cpu

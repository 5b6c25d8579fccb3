#pragma once

#include <array>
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
  // Unmaps all the pages that hold no block.
  void trim();

 private:
  void return_pages(size_t spare_bytes);

  std::byte* base_ = nullptr;
  size_t capacity_ = 0;
  std::mutex mutex_;
  // Sizes by offset.
  std::map<size_t, size_t> free_;
  std::unordered_map<size_t, size_t> used_;
  // By page. A returned one has been resident before, and was given back as spare.
  enum class Page : uint8_t { untouched, resident, returned };
  std::vector<Page> pages_;
  size_t used_bytes_ = 0, resident_bytes_ = 0, peak_bytes_ = 0;
  // Of the pages that were needed again after they had been returned. So many more may stay.
  size_t missed_bytes_ = 0;
};

// Slots for the results of tiny programs. posix_memalign is several times slower than malloc, since
// it splits a larger block each time.
class SmallBlocks {
 public:
  static constexpr size_t kBytes = 512;

  // Null if all are taken.
  void* allocate();
  bool owns(const void* block) const {
    return block >= slots_.data() && block < slots_.data() + slots_.size();
  }
  void release(void* block);

 private:
  struct alignas(Arena::kAlignment) Slot {
    Slot* next_free;
    std::array<std::byte, kBytes - sizeof(void*)> rest;
  };

  std::mutex mutex_;
  Slot* free_ = nullptr;
  // The others have never been touched, and so take no memory.
  size_t ever_used_ = 0;
  std::array<Slot, 16384> slots_;
};

}  // namespace systole::target::cpu

#include "target/cpu/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <ranges>
#include <utility>

namespace systole::target::cpu {
namespace {

constexpr size_t kPage = 2 << 20;
constexpr size_t kMostSpareBytes = 256 << 20;
// Arrays that lie a power of two apart would compete for the same cache sets.
constexpr size_t kStagger = 5 * Arena::kAlignment;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

Arena::Arena(size_t capacity) {
  void* start = mmap(nullptr, capacity + kPage, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  const auto address = reinterpret_cast<uintptr_t>(start);
  base_ = static_cast<std::byte*>(start) + (round_up(address, kPage) - address);
  capacity_ = capacity / kPage * kPage;
  madvise(base_, capacity_, MADV_HUGEPAGE);
  free_[0] = capacity_;
  pages_.resize(capacity_ / kPage);
}

void* Arena::allocate(size_t size) {
  if (size > capacity_) return nullptr;
  size = round_up(size, kAlignment) + kStagger;
  const std::lock_guard lock(mutex_);
  const auto gap = std::ranges::find_if(free_, [&](const auto& gap) { return gap.second >= size; });
  if (gap == free_.end()) return nullptr;
  const auto [offset, room] = *gap;
  free_.erase(gap);
  if (room > size) free_[offset + size] = room - size;
  used_[offset] = size;
  used_bytes_ += size;
  for (size_t page = offset / kPage; page * kPage < offset + size; ++page) {
    resident_bytes_ += pages_[page] == Page::resident ? 0 : kPage;
    missed_bytes_ += pages_[page] == Page::returned ? kPage : 0;
    pages_[page] = Page::resident;
  }
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  return base_ + offset;
}

void Arena::release(void* block) {
  const std::lock_guard lock(mutex_);
  const auto entry = used_.extract(static_cast<std::byte*>(block) - base_);
  used_bytes_ -= entry.mapped();
  auto gap = free_.emplace(entry.key(), entry.mapped()).first;
  const auto join_next = [&](auto first) {
    const auto next = std::next(first);
    if (next == free_.end() || first->first + first->second != next->first) return;
    first->second += next->second;
    free_.erase(next);
  };
  join_next(gap);
  if (gap != free_.begin()) join_next(std::prev(gap));
  const size_t spare_bytes = kMostSpareBytes + std::min(missed_bytes_, peak_bytes_ - used_bytes_);
  if (resident_bytes_ > used_bytes_ + spare_bytes) return_pages(spare_bytes);
}

void Arena::trim() {
  const std::lock_guard lock(mutex_);
  return_pages(0);
  std::ranges::replace(pages_, Page::returned, Page::untouched);
  missed_bytes_ = 0;
  peak_bytes_ = used_bytes_;
}

// The highest go first, since the lowest are the first to be used again.
void Arena::return_pages(size_t spare_bytes) {
  for (const auto& [offset, size] : free_ | std::views::reverse) {
    for (size_t page = (offset + size) / kPage; page-- > round_up(offset, kPage) / kPage;) {
      if (pages_[page] != Page::resident) continue;
      madvise(base_ + page * kPage, kPage, MADV_DONTNEED);
      pages_[page] = Page::returned;
      resident_bytes_ -= kPage;
      if (resident_bytes_ <= used_bytes_ + spare_bytes) return;
    }
  }
}

void* SmallBlocks::allocate() {
  const std::lock_guard lock(mutex_);
  if (free_ != nullptr) return std::exchange(free_, free_->next_free);
  return ever_used_ < slots_.size() ? &slots_[ever_used_++] : nullptr;
}

void SmallBlocks::release(void* block) {
  const std::lock_guard lock(mutex_);
  auto* const slot = static_cast<Slot*>(block);
  slot->next_free = std::exchange(free_, slot);
}

}  // namespace systole::target::cpu

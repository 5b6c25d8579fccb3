#include "aten/device/pinned.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

namespace systole::aten {
namespace {

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto& allocator = *new PinnedAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    bytes = std::max<size_t>(bytes, 1);
    const std::shared_ptr<void> memory(c10::alloc_cpu(bytes), c10::free_cpu);
    const std::lock_guard lock(mutex_);
    blocks_.emplace(reinterpret_cast<uintptr_t>(memory.get()), Block{memory, bytes});
    return {memory.get(), memory.get(), release, at::kCPU};
  }
  std::shared_ptr<const void> block_at(const void* data) {
    const auto address = reinterpret_cast<uintptr_t>(data);
    const std::lock_guard lock(mutex_);
    const auto block = blocks_.lower_bound(address);
    const bool is_inside = block != blocks_.end() && address < block->first + block->second.bytes;
    return is_inside ? block->second.memory : nullptr;
  }
  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }
  // A copy keeps its block by itself.
  bool record_event(void* /*data*/, void* /*context*/, c10::Stream /*stream*/) override {
    return true;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  struct Block {
    std::shared_ptr<void> memory;
    size_t bytes;
  };

  static void release(void* data) {
    std::unique_lock lock(instance().mutex_);
    const auto block = instance().blocks_.extract(reinterpret_cast<uintptr_t>(data));
    lock.unlock();
  }

  std::mutex mutex_;
  std::map<uintptr_t, Block, std::greater<>> blocks_;
};

}  // namespace

at::HostAllocator& pinned_allocator() { return PinnedAllocator::instance(); }

std::shared_ptr<const void> pinned_block(const void* address) {
  return PinnedAllocator::instance().block_at(address);
}

void finish_copies_of(const at::Tensor& host, bool will_write) {
  if (!host.is_cpu() || host._is_zerotensor() || !pinned_block(host.const_data_ptr())) return;
  const std::span bytes(
      static_cast<const std::byte*>(host.const_data_ptr()),
      at::detail::computeStorageNbytes(host.sizes(), host.strides(), host.itemsize()));
  for (const auto& device : execute::Runtime::get().devices())
    device->finish_copies_of(bytes, will_write);
}

}  // namespace systole::aten

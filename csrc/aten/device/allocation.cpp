#include "aten/device/allocation.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "aten/device/op_scope.h"
#include "aten/device/storage.h"
#include "observe/timeline.h"

namespace systole::aten {
namespace {

constexpr int kOffsetBits = 40;
// The lowest numbers are skipped, which keeps the addresses clear of all that a process can map.
constexpr uint32_t kFirstNumber = 1 << 17, kEndNumber = 1 << 23, kChunk = 1024;

// Allocations never move, so that finding one by its number needs no lock.
class Pool {
 public:
  Allocation& at(uint32_t number) {
    TORCH_CHECK(number < kEndNumber && chunks_[number / kChunk],
                "not an address on the tpu device");
    return (*chunks_[number / kChunk])[number % kChunk];
  }

  Allocation& take() {
    const std::lock_guard lock(mutex_);
    if (free_.empty()) grow();
    Allocation* allocation = free_.back();
    free_.pop_back();
    return *allocation;
  }

  void give_back(Allocation& allocation) {
    const std::lock_guard lock(mutex_);
    free_.push_back(&allocation);
  }

 private:
  void grow() {
    if (end_ >= kEndNumber) raise(out_of_memory("There are too many live tensors."));
    chunks_[end_ / kChunk] = std::make_unique<std::array<Allocation, kChunk>>();
    for (Allocation& allocation : *chunks_[end_ / kChunk]) {
      allocation.number = end_++;
      free_.push_back(&allocation);
    }
  }

  std::mutex mutex_;
  std::array<std::unique_ptr<std::array<Allocation, kChunk>>, kEndNumber / kChunk> chunks_;
  std::vector<Allocation*> free_;
  uint32_t end_ = kFirstNumber;
};

Pool& pool = *new Pool;

void* address_of(const Allocation& allocation) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is never dereferenced.
  return reinterpret_cast<void*>(uintptr_t{allocation.number} << kOffsetBits);
}

void tell_profiler(const Allocation& allocation, int64_t change) {
  if (!observe::timeline::is_on() || change == 0) return;
  const auto total = static_cast<size_t>(allocation.device->memory().allocated());
  c10::reportMemoryUsageToProfiler(address_of(allocation), change, total, total,
                                   torch_device(*allocation.device));
}

void release(void* context) {
  if (context == nullptr || pjrt::in_forked_child()) return;
  auto& allocation = *static_cast<Allocation*>(context);
  allocation.device->memory().release(allocation.reserved_bytes);
  tell_profiler(allocation, -allocation.reserved_bytes);
  if (Origin* origin = std::exchange(allocation.origin, nullptr)) {
    origin->bytes -= allocation.reserved_bytes;
    --origin->tensors;
  }
  allocation.array = nullptr;
  allocation.is_running_state = false;
  allocation.earlier.clear();
  allocation.untyped = std::vector<std::byte>();
  allocation.likely_dtype = std::nullopt;
  pool.give_back(allocation);
}

int64_t stored_bytes(const execute::Device& device, int64_t bytes, c10::IntArrayRef dims) {
  const auto of_array = device.executor().runs_on.stored_bytes;
  if (of_array == nullptr || dims.empty()) return bytes;
  const int64_t count = c10::multiply_integers(dims);
  const bool is_dense = count > 0 && bytes % count == 0 && bytes / count <= item_size(c128);
  return is_dense ? of_array({dims.data(), dims.size()}, bytes / count) : bytes;
}

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return aten::allocate(device_at(-1), bytes); }
  void copy_data(void* destination, const void* source, size_t bytes) const override {
    copy_bytes(destination, source, static_cast<int64_t>(bytes));
  }
  bool initialized() override { return execute::Runtime::if_open() != nullptr; }
  // Pending ops are all that keeps a freed tensor's memory.
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    if (execute::Runtime* runtime = execute::Runtime::if_open()) {
      for (const auto& device : runtime->devices())
        with_torch_errors([&] { device->finish(trace::Cut::synchronize); });
      target::of_client(runtime->client()).release_spare_memory();
    }
  }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    execute::Device& device = device_at(index);
    const execute::MemoryLedger& memory = device.memory();
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes}) {
      (*bytes)[0].current = memory.allocated();
      (*bytes)[0].peak = memory.peak();
    }
    stats.reserved_bytes[0].current = device.memory_report().reserved();
    stats.reserved_bytes[0].peak = memory.peak_reserved();
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex index) override { device_at(index).memory().reset_peak(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    execute::Device& device = device_at(index);
    const int64_t capacity = device.memory().capacity();
    return {std::max<int64_t>(capacity - device.memory_report().reserved(), 0), capacity};
  }
};

Allocator& allocator = *new Allocator;
const c10::AllocatorRegisterer<kTpu> registration(&allocator);

}  // namespace

Allocation& Allocation::containing(const void* address) {
  return pool.at(reinterpret_cast<uintptr_t>(address) >> kOffsetBits);
}

int64_t Allocation::offset_of(const void* address) {
  return reinterpret_cast<intptr_t>(address) & ((int64_t{1} << kOffsetBits) - 1);
}

c10::DataPtr allocate(execute::Device& device, size_t bytes, c10::IntArrayRef dims) {
  if (bytes == 0) return {nullptr, nullptr, release, torch_device(device)};
  int64_t reserved = 0;
  try {
    if (bytes >> kOffsetBits != 0) device.memory().refuse(static_cast<double>(bytes));
    if (trace::context.capture == nullptr)
      reserved = stored_bytes(device, static_cast<int64_t>(bytes), dims);
    device.memory().reserve(reserved);
  } catch (const Error& error) {
    note_lack_of_memory(device);
    raise(error);
  }
  Allocation& allocation = pool.take();
  allocation.device = &device;
  allocation.reserved_bytes = reserved;
  allocation.bytes = static_cast<int64_t>(bytes);
  tell_profiler(allocation, reserved);
  c10::DataPtr data{address_of(allocation), &allocation, release, torch_device(device)};
  allocation.origin = origin_for(device.index(), reserved);
  if (allocation.origin != nullptr) {
    allocation.origin->bytes += reserved;
    ++allocation.origin->tensors;
  }
  return data;
}

c10::Storage make_storage(execute::Device& device, size_t bytes, c10::IntArrayRef dims) {
  return {c10::Storage::use_byte_size_t(), bytes, allocate(device, bytes, dims), &allocator,
          /*resizable=*/true};
}

at::Tensor make_tensor(c10::Storage storage, caffe2::TypeMeta dtype) {
  return at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
}

at::Tensor make_tensor(execute::Device& device, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides, size_t bytes) {
  at::Tensor tensor =
      make_tensor(make_storage(device, bytes, sizes), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

}  // namespace systole::aten

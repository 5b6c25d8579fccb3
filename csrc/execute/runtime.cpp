#include "execute/runtime.h"

#include "target/cpu/cpu_plugin.h"

namespace systole::graph {
namespace {

Platform& configured = *new Platform;
std::atomic<Runtime*> instance = nullptr;

}  // namespace

void Runtime::configure(Platform platform) { configured = std::move(platform); }

int Runtime::device_count() { return configured.device_count; }

Runtime* Runtime::if_open() {
  return pjrt::in_forked_child() ? nullptr : instance.load(std::memory_order_acquire);
}

Runtime& Runtime::get() {
  if (Runtime* runtime = if_open()) return *runtime;
  require(!pjrt::in_forked_child(),
          "Cannot re-initialize TPU in forked subprocess. To use TPU with multiprocessing, you "
          "must use the 'spawn' start method");
  require(configured.error.empty(), configured.error);
  static std::mutex mutex;
  // A second attempt after a failed one can abort inside libtpu.
  static std::string failure;
  std::unique_lock lock(mutex);
  const bool first = instance == nullptr && failure.empty();
  if (first) {
    try {
      const pjrt::CpuPluginEnvironment environment(configured.library);
      instance = new Runtime(configured);
    } catch (const Error& error) {
      failure = concat("The PJRT plugin ", configured.library, " failed: ", error.what(), "\n",
                       configured.advice);
    }
  }
  require(failure.empty(), failure);
  lock.unlock();
  if (first && configured.on_open) configured.on_open();
  return *instance;
}

Runtime::Runtime(const Platform& platform)
    : client_(pjrt::Plugin::load(platform.library), platform.client_options),
      compiler_(client_, platform.library, platform.cache_directory, platform.cache_limit) {
  const std::span chips = client_.devices();
  require(!chips.empty(), "it found no device");
  const int64_t count = platform.one_chip
                            ? platform.device_count
                            : std::min<int64_t>(std::ssize(chips), platform.device_count);
  for (int index = 0; index < count; ++index)
    devices_.push_back(
        std::make_unique<Device>(index, chips[platform.one_chip ? 0 : index], client_, programs_));
  pjrt::tune_allocator(platform.library);
  programs_.set_options(platform.compile_options);
  compiler_.set_dump_directory(platform.dump_directory);
  // The plugin knows better than the guess that was made without it.
  configured.device_count = static_cast<int>(count);
}

Device& Runtime::device(int index) {
  if (index < 0 || index >= std::ssize(devices_)) check_device_index(index);
  return *devices_[index];
}

void check_device_index(int index) {
  const int count = Runtime::device_count();
  if (index >= 0 && index < count) return;
  fail("invalid device ordinal: there is no tpu:", index, ". ",
       count == 1 ? "The only device is tpu:0."
                  : concat("The devices are tpu:0 to tpu:", count - 1, "."));
}

}  // namespace systole::graph

#include "execute/runtime.h"

#include <iostream>
#include <thread>

#include "observe/costs.h"
#include "observe/metrics.h"

namespace systole::execute {
namespace {

Platform& configured = *new Platform;
auto& configured_executor = *new Runtime::MakeExecutor;
// The first is set by the thread that opens the plugin, and the second by the first to use it.
Runtime* opened = nullptr;
std::atomic<Runtime*> instance = nullptr;

constexpr std::chrono::seconds kUsualOpening(30);

pjrt::Client open(const Platform& platform) {
  pjrt::Client client =
      target::of_library(platform.library).open(platform.library, platform.client_options);
  require(!client.devices().empty(), "it found no device");
  return client;
}

}  // namespace

void Runtime::configure(Platform platform) { configured = std::move(platform); }

void Runtime::replace_executor(MakeExecutor make_executor) {
  configured_executor = std::move(make_executor);
}

int Runtime::device_count() { return configured.device_count; }

Runtime* Runtime::if_open() {
  return pjrt::in_forked_child() ? nullptr : instance.load(std::memory_order_acquire);
}

pjrt::CompletionPtr Runtime::start_opening() {
  require(!pjrt::in_forked_child(),
          "Cannot re-initialize TPU in forked subprocess. To use TPU with multiprocessing, you "
          "must use the 'spawn' start method");
  require(configured.error.empty(), configured.error);
  // A second attempt after a failed one can abort inside libtpu.
  static std::atomic<bool> has_started = false;
  static const auto& opening = *new pjrt::CompletionPtr(std::make_shared<pjrt::Completion>());
  if (has_started) return opening;
  const auto [refusal, peers] =
      configured.before_open ? configured.before_open() : std::pair<std::string, std::string>();
  require(refusal.empty(), refusal);
  if (has_started.exchange(true)) return opening;
  const auto run = [] {
    try {
      observe::metrics();
      observe::costs();
      opened = new Runtime(configured, configured_executor);
    } catch (const std::exception& error) {
      opening->error =
          Error(ErrorKind::runtime, concat("The PJRT plugin ", configured.library,
                                           " failed: ", error.what(), "\n", configured.advice));
    }
    opening->set();
  };
  if (peers.empty()) {
    run();
    return opening;
  }
  // Nothing can interrupt the plugin's wait, so the user's thread keeps out of it.
  std::thread(run).detach();
  std::thread([notice = "Systole: the TPU opens once all of these have come: " + peers + "\n"] {
    std::this_thread::sleep_for(kUsualOpening);
    if (!opening->is_set()) std::cerr << notice;
  }).detach();
  return opening;
}

Runtime& Runtime::get() {
  if (Runtime* runtime = if_open()) return *runtime;
  const pjrt::CompletionPtr opening = start_opening();
  opening->wait();
  if (opening->error) throw Error(*opening->error);
  static std::once_flag once;
  bool is_first = false;
  std::call_once(once, [&] {
    // The plugin knows better than the guess that was made without it.
    configured.device_count = static_cast<int>(opened->devices_.size());
    instance = opened;
    is_first = true;
  });
  if (is_first && configured.on_open) configured.on_open();
  return *opened;
}

Runtime::Runtime(const Platform& platform, const MakeExecutor& make_executor)
    : library_(platform.library),
      client_(open(platform)),
      compiler_(client_, target::of_client(client_), platform.library, platform.cache_directory,
                platform.cache_limit, platform.compile_threads),
      executor_(std::make_unique<Executor>(client_, library_, compiler_)) {
  if (make_executor) executor_ = make_executor(*executor_);
  const std::span chips = client_.devices();
  const int64_t count = platform.one_chip
                            ? platform.device_count
                            : std::min<int64_t>(std::ssize(chips), platform.device_count);
  for (int index = 0; index < count; ++index)
    devices_.push_back(std::make_unique<Device>(index, chips[platform.one_chip ? 0 : index],
                                                *executor_, programs_, memos_));
}

void Runtime::flush(Cut cut) {
  for (const auto& device : devices_) device->flush(cut);
}

void Runtime::forget_sizes() {
  for (const auto& device : devices_) DeviceLock(*device).recorder().forget_sizes();
}

void Runtime::clear_caches() {
  programs_.clear();
  memos_.clear();
  forget_sizes();
}

void Runtime::shut_down() {
  for (const auto& device : devices_) device->shut_down();
  compiler_.pause();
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

}  // namespace systole::execute

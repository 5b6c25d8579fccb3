#pragma once

#include "execute/device.h"

namespace systole::execute {

// Which plugin to open. It is known at import, long before the plugin is opened.
struct Platform {
  std::string library;
  int device_count = 0;
  // Whether every index stands for the one chip that this process has.
  bool one_chip = false;
  pjrt::Options client_options;
  std::string cache_directory;
  int64_t cache_limit = 0;
  int compile_threads = 1;
  // Why the device cannot be used, if that is known already.
  std::string error;
  // What to try if the library fails to open.
  std::string advice;
  // Called with no lock held, just before the plugin is loaded. It returns why it cannot be, or
  // else the other processes that opening it waits for, if there are any.
  std::function<std::pair<std::string, std::string>()> before_open;
  // Called once, likewise, when the plugin has opened.
  std::function<void()> on_open;
};

// An open plugin with its devices and caches.
class Runtime {
 public:
  using MakeExecutor = std::function<std::unique_ptr<Executor>(const Executor& usual)>;

  explicit Runtime(const Platform& platform, const MakeExecutor& make_executor = nullptr);

  // These are for the process's own runtime, which is never destroyed: tensors can outlive `main`.
  static void configure(Platform platform);
  // Call before the plugin is opened.
  static void replace_executor(MakeExecutor make_executor);
  static int device_count();
  // Returns at once if opening the plugin waits for other processes.
  static pjrt::CompletionPtr start_opening();
  // Opens the plugin at the first call.
  static Runtime& get();
  // Null until then, and in a forked child.
  static Runtime* if_open();

  Device& device(int index);
  std::span<const std::unique_ptr<Device>> devices() const { return devices_; }
  const std::string& library() const { return library_; }
  const pjrt::Client& client() const { return client_; }
  const Executor& executor() const { return *executor_; }
  compile::Compiler& compiler() { return compiler_; }
  compile::ProgramCache& programs() { return programs_; }
  Memos& memos() { return memos_; }

  // Sends what any device has recorded on its way.
  void flush(Cut cut);
  // After these, every size is new again; and so is every program and every plan.
  void forget_sizes();
  void clear_caches();
  void shut_down();

 private:
  const std::string library_;
  pjrt::Client client_;
  compile::Compiler compiler_;
  std::unique_ptr<Executor> executor_;
  compile::ProgramCache programs_;
  Memos memos_;
  std::vector<std::unique_ptr<Device>> devices_;
};

// Fails unless there is a device with this index. It does not open the plugin.
void check_device_index(int index);

}  // namespace systole::execute

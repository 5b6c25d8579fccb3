#pragma once

#include "execute/device.h"

namespace systole::graph {

// Which plugin to open. It is known at import, long before the plugin is opened.
struct Platform {
  std::string library;
  int device_count = 0;
  // Whether every index stands for the one chip that this process has.
  bool one_chip = false;
  pjrt::Options client_options, compile_options;
  std::string dump_directory, cache_directory;
  int64_t cache_limit = 0;
  // Why the device cannot be used, if that is known already.
  std::string error;
  // What to try if the library fails to open.
  std::string advice;
  // Called once, with no lock held, when the plugin has opened.
  std::function<void()> on_open;
};

// The open plugin and its devices. It is never destroyed: tensors can outlive `main`.
class Runtime {
 public:
  static void configure(Platform platform);
  static int device_count();
  // Opens the plugin at the first call.
  static Runtime& get();
  // Null until then, and in a forked child.
  static Runtime* if_open();

  Device& device(int index);
  std::span<const std::unique_ptr<Device>> devices() const { return devices_; }
  Compiler& compiler() { return compiler_; }
  ProgramCache& programs() { return programs_; }
  const pjrt::Client& client() const { return client_; }

 private:
  explicit Runtime(const Platform& platform);

  pjrt::Client client_;
  Compiler compiler_;
  ProgramCache programs_{compiler_};
  std::vector<std::unique_ptr<Device>> devices_;
};

// Fails unless there is a device with this index. It does not open the plugin.
void check_device_index(int index);

}  // namespace systole::graph

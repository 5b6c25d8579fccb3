#pragma once

#include <functional>
#include <span>
#include <utility>

#include "base/type.h"
#include "pjrt/options.h"
#include "pjrt/plugin.h"

namespace systole::pjrt {

void destroy(const Plugin& plugin, PJRT_Event* event);
void destroy(const Plugin& plugin, PJRT_Buffer* buffer);
void destroy(const Plugin& plugin, PJRT_Executable* executable);
void destroy(const Plugin& plugin, PJRT_LoadedExecutable* executable);
void destroy(const Plugin& plugin, PJRT_TopologyDescription* topology);

// The numbers among these.
Options numbers_of(std::span<const PJRT_NamedValue> values);

// Owns one PJRT object, or nothing.
template <class T>
class Handle {
 public:
  Handle() = default;
  Handle(const Plugin& plugin, T* raw) : plugin_(&plugin), raw_(raw) {}
  Handle(Handle&& other) noexcept
      : plugin_(other.plugin_), raw_(std::exchange(other.raw_, nullptr)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(plugin_, other.plugin_);
    std::swap(raw_, other.raw_);
    return *this;
  }
  ~Handle() {
    if (raw_ == nullptr || in_forked_child()) return;
    try {
      destroy(*plugin_, raw_);
    } catch (...) {  // NOLINT(bugprone-empty-catch): all that is lost is the object.
    }
  }

  explicit operator bool() const { return raw_ != nullptr; }
  T* get() const { return raw_; }
  // The caller then owns it.
  T* release() { return std::exchange(raw_, nullptr); }
  const Plugin& plugin() const { return *plugin_; }

 private:
  const Plugin* plugin_ = nullptr;
  T* raw_ = nullptr;
};

class Event : public Handle<PJRT_Event> {
 public:
  using Handle::Handle;
  bool ready() const;
  // Blocks until the event is ready, and throws its error.
  void await() const;
  // `callback` may run at once, or later on a thread of the plugin's.
  void on_ready(std::function<void()> callback) const;
};

class Buffer : public Handle<PJRT_Buffer> {
 public:
  using Handle::Handle;
  Event defined() const;
  // Starts a copy to the host, in row-major order whatever the device's layout.
  Event download(const Type& type, void* destination) const;
  Buffer copy_to(PJRT_Device* device) const;
};

// What running a program takes, by the compiler's count.
struct Footprint {
  int64_t arguments = 0;
  int64_t outputs = 0;
  int64_t aliased = 0;
  int64_t scratch = 0;
  int64_t code = 0;
};

class Executable : public Handle<PJRT_Executable> {
 public:
  using Handle::Handle;
  Footprint footprint() const;
  // The compiler's estimates, such as "flops" and "bytes accessed".
  Options costs() const;
  std::string serialize() const;
};

class LoadedExecutable : public Handle<PJRT_LoadedExecutable> {
 public:
  using Handle::Handle;
  Executable executable() const;
  // The caller owns the buffers that `outputs` receives. The arguments at the positions `kept` are
  // copied where the program would take them over.
  Event launch(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
               std::span<PJRT_Buffer*> outputs, int launch_id = 0,
               std::span<const int64_t> kept = {}) const;
};

}  // namespace systole::pjrt

#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>

#include "base/signal.h"
#include "base/type.h"
#include "pjrt/options.h"
#include "pjrt/plugin.h"

namespace systole::pjrt {

void destroy(const Plugin& plugin, PJRT_Event* event);
void destroy(const Plugin& plugin, PJRT_Buffer* buffer);
void destroy(const Plugin& plugin, PJRT_Executable* executable);
void destroy(const Plugin& plugin, PJRT_LoadedExecutable* executable);
void destroy(const Plugin& plugin, PJRT_TopologyDescription* topology);

// The entries of a plugin's array, which may be longer than our header has them.
std::vector<const PJRT_NamedValue*> entries_of(const PJRT_NamedValue* first, size_t count);
// The numbers among them.
Options numbers_of(const PJRT_NamedValue* first, size_t count);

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

// How an event ends. Asking makes no call to the plugin.
struct Completion : Signal {
  bool has_failed() const { return is_set() && error; }

  // Final once the signal is set.
  std::optional<Error> error;
  Handle<PJRT_Event> event;
};
using CompletionPtr = std::shared_ptr<Completion>;

CompletionPtr succeeded();
CompletionPtr failed(const Error& error);
// Ends when both have, and fails if either does.
CompletionPtr both(const CompletionPtr& first, const CompletionPtr& second);

class Event : public Handle<PJRT_Event> {
 public:
  using Handle::Handle;
  // `finish` runs just before the signal is set, on any thread, and is told whether all went well.
  // If the plugin will not call back, this blocks instead, so hold no lock.
  CompletionPtr follow(std::function<void(bool)> finish = nullptr) &&;
};

class Buffer : public Handle<PJRT_Buffer> {
 public:
  using Handle::Handle;
  // Ends once its elements are there.
  Event ready_event() const;
  // Starts a copy to the host, in row-major order whatever the device's layout.
  Event download(const Type& type, void* destination) const;
  Buffer copy_to(PJRT_Device* device) const;
};
// Shared, so that a call can use a buffer with no lock held.
using BufferPtr = std::shared_ptr<Buffer>;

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

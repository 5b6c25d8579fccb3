#pragma once

#include <pjrt_c_api.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstddef>
#include <memory>
#include <string>

#include "base/error.h"

namespace systole::pjrt {

// A struct that a plugin gets by its address. One that was built with a later header may read or
// write the fields that have been added since, whatever `struct_size` says.
template <class Struct>
struct WithSlack {
  Struct fields;
  std::array<std::byte, std::max<size_t>(sizeof(Struct), 64)> slack{};
};

// A loaded PJRT library. It is never unloaded: plugins leave threads behind.
class Plugin {
 public:
  static const Plugin& load(const std::string& path);

  // The one doorway to the C API; use it through PJRT_CALL.
  template <class Args, class Function>
  Args call(Function PJRT_Api::* function, size_t offset, const char* name, size_t size,
            const Args& given) const {
    if (offset >= api_->struct_size || api_->*function == nullptr) {
      throw Error(ErrorKind::not_implemented, concat("the PJRT plugin has no ", name));
    }
    WithSlack<Args> args{given};
    args.fields.struct_size = size;
    check((api_->*function)(&args.fields));
    return args.fields;
  }

  // Null if it has none of this type.
  const PJRT_Extension_Base* extension(PJRT_Extension_Type type) const;

  // Takes `error`, and throws it unless it is null.
  void check(PJRT_Error* error) const;

 private:
  void discard(PJRT_Error* error) const;

  explicit Plugin(const PJRT_Api* api) : api_(api) {}
  const PJRT_Api* api_;
};

// libtpu takes over SIGTERM as it starts, which would keep a script from saving its work when its
// machine is preempted. This puts the process's own handlers back when it goes.
class KeptSignalHandlers {
 public:
  KeptSignalHandlers();
  ~KeptSignalHandlers();
  KeptSignalHandlers(const KeptSignalHandlers&) = delete;
  KeptSignalHandlers& operator=(const KeptSignalHandlers&) = delete;

 private:
  struct sigaction interrupt_{}, terminate_{};
};

// Whether this process was forked after a plugin was loaded. The plugin's threads are then gone,
// and any call into it may hang.
bool in_forked_child();

}  // namespace systole::pjrt

// Calls PJRT_<name> with designated arguments, and returns the struct that it filled.
#define PJRT_CALL(plugin, name, ...)                                            \
  (plugin).call(&PJRT_Api::PJRT_##name, offsetof(PJRT_Api, PJRT_##name), #name, \
                PJRT_##name##_Args_STRUCT_SIZE, PJRT_##name##_Args{__VA_ARGS__})

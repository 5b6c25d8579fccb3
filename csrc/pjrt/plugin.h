#pragma once

#include <pjrt_c_api.h>

#include <cstddef>
#include <memory>
#include <string>

#include "base/error.h"

namespace systole::pjrt {

// A loaded PJRT library. It is never unloaded: plugins leave threads behind.
class Plugin {
 public:
  static const Plugin& load(const std::string& path);

  // The one doorway to the C API; use it through PJRT_CALL.
  template <class Args, class Function>
  Args call(Function PJRT_Api::* function, size_t offset, const char* name, size_t size,
            Args args) const {
    if (offset >= api_->struct_size || api_->*function == nullptr) {
      throw Error(ErrorKind::not_implemented, concat("the PJRT plugin has no ", name));
    }
    args.struct_size = size;
    check((api_->*function)(&args));
    return args;
  }

  // Takes `error`, and throws it unless it is null.
  void check(PJRT_Error* error) const;
  void discard(PJRT_Error* error) const;

 private:
  explicit Plugin(const PJRT_Api* api) : api_(api) {}
  const PJRT_Api* api_;
};

// Whether this process was forked after a plugin was loaded. The plugin's threads are then gone,
// and any call into it may hang.
bool in_forked_child();

}  // namespace systole::pjrt

// Calls PJRT_<name> with designated arguments, and returns the struct that it filled.
#define PJRT_CALL(plugin, name, ...)                                            \
  (plugin).call(&PJRT_Api::PJRT_##name, offsetof(PJRT_Api, PJRT_##name), #name, \
                PJRT_##name##_Args_STRUCT_SIZE, PJRT_##name##_Args{__VA_ARGS__})

#pragma once

#include "base/error.h"

namespace systole {

// Something that our own code should have made impossible. Unlike a refusal, it is never worked
// around in silence.
class BrokenInvariant : public Error {
 public:
  explicit BrokenInvariant(const std::string& message) : Error(ErrorKind::runtime, message) {}
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void broken(const Parts&... parts) {
  throw BrokenInvariant(concat(parts...));
}

template <class... Parts>
void expect(bool condition, const Parts&... parts) {
  if (!condition) broken(parts...);
}

// What the user is told, once it is clear that their input is not at fault.
inline Error internal_error(const std::string& place, const std::string& cause) {
  return {ErrorKind::runtime, concat("Systole has a bug: ", place, " failed with \"", cause,
                                     "\". Please report it, with the code that led here.")};
}

}  // namespace systole

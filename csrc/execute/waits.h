#pragma once

#include <optional>

#include "base/error.h"
#include "base/signal.h"

namespace systole::execute {

// All waits of the user's threads for one device, so that they can all be ended. The device's lock
// guards it.
class Waits {
 public:
  // Releases the lock meanwhile. Ctrl-C interrupts it.
  void wait(Lock& lock, Signal& signal);

  // For a launch that will never finish: from now on this error ends every wait.
  void give_up(const Error& error);
  bool has_given_up() const { return given_up_.has_value(); }
  void raise_if_given_up() const {
    if (given_up_) throw Error(*given_up_);
  }

 private:
  std::optional<Error> given_up_;
  std::vector<std::weak_ptr<Signal>> sleepers_;
};

}  // namespace systole::execute

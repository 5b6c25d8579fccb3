#pragma once

#include <deque>

#include "execute/checks.h"
#include "execute/executor.h"
#include "trace/cut.h"

namespace systole::execute {

// A device's launches that may still be running, oldest first. It keeps the host from running too
// far ahead of them. The device's lock guards it, and each method that takes a Lock may release it.
class LaunchQueue {
 public:
  LaunchQueue(DeviceResources& device, FailureLog& failures)
      : device_(device), failures_(failures) {}

  // Gives the tape's outputs their buffers. With `donors_may_be_held`, a donor that something else
  // still holds is copied.
  void launch(const Tape& tape, const compile::ProgramPtr& program, Cut cut,
              bool donors_may_be_held);
  // Takes in the outcome of the launches that have finished.
  void retire_finished();

  LaunchId latest() const { return latest_; }
  LaunchId oldest() const { return in_flight_.front().id; }
  // As of the last `retire_finished`.
  bool is_in_flight(LaunchId id) const { return !in_flight_.empty() && oldest() <= id; }
  // A plugin may refuse a program only when it runs it, so such a launch can still fail as a whole.
  bool is_first_run_in_flight(LaunchId id) const { return is_in_flight(id) && at(id).is_first_run; }

  // For that launch and all before it.
  void wait(Lock& lock, LaunchId id);
  // These return whether they did wait.
  bool wait_for_room(Lock& lock);
  // Until no failure can come to light in what has been launched.
  bool wait_for_checks(Lock& lock);
  // Calls back, on any thread, once what has been launched is finished.
  void when_idle(std::function<void()> callback) const;

  // For a launch that will never finish: from now on this error ends every launch and every wait.
  void give_up(const Error& error);
  bool has_given_up() const { return given_up_.has_value(); }

 private:
  struct Launch {
    // The event still to wait for, if any.
    const pjrt::Event* unfinished() const;

    LaunchId id;
    pjrt::Event done;
    std::unique_ptr<Checks> checks;
    // Of the memory that it holds until it finishes.
    int64_t bytes;
    compile::ProgramPtr program;
    ThreadId thread;
    bool is_first_run;
    // Destroying one of these would block until the launch is finished.
    std::vector<pjrt::Buffer> donated = {};
  };

  const Launch& at(LaunchId id) const { return in_flight_[id.value - oldest().value]; }
  pjrt::Buffer upload_scalars(const Tape& tape, const compile::ScalarPlan& plan);

  DeviceResources& device_;
  FailureLog& failures_;
  std::deque<Launch> in_flight_;
  int64_t bytes_in_flight_ = 0;
  LaunchId latest_;
  // The last launch that may have a new failure, and the last that may have inherited a known one.
  LaunchId last_checked_, last_tainted_;
  std::optional<Error> given_up_;
  std::vector<std::weak_ptr<Signal>> sleepers_;
  // Kept between launches for their capacity.
  std::vector<PJRT_Buffer*> arguments_, results_;
  std::vector<int32_t> words_;
  Type words_type_{i32, {0}};
};

}  // namespace systole::execute

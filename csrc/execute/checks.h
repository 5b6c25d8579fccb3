#pragma once

#include "execute/failure_log.h"
#include "trace/tape.h"

namespace systole::execute {

// The results of a launch's checks, on their way to the host.
struct Status {
  // Call with no lock held. A failure shows in `fetched`.
  Status(pjrt::BufferPtr buffer, const Tape& tape);

  pjrt::BufferPtr buffer;
  std::vector<int64_t> results;
  pjrt::CompletionPtr fetched;
};

// The checks of one launch, and the error states that wait for them.
class Checks {
 public:
  // Gives each of the tape's outputs an error state on just the checks that it depends on. Returns
  // null where there is nothing to wait for.
  static std::unique_ptr<Checks> trace(const Tape& tape);

  // Settles the error states, after those of earlier launches. The checks that failed go to the
  // log. With no status, all pass, unless the whole launch has failed.
  void settle(const Status* status, const ErrorStatePtr& of_launch, FailureLog& log);
  // Once they are settled: whether a value has a failure, of its own or inherited.
  bool spoiled_any() const { return spoiled_any_; }

 private:
  struct Pending {
    ErrorStatePtr errors;
    const Op* op;
    ThreadId thread;
    std::shared_ptr<const hlo::Check> check;
  };

  ErrorStatePtr merge(const ErrorStatePtr& a, const ErrorStatePtr& b);
  ErrorStatePtr add_state(ErrorStatePtr a, ErrorStatePtr b, ViewSpan view = {});

  std::vector<ErrorStatePtr> states_;  // Parents come first.
  std::vector<Pending> pending_;
  bool spoiled_any_ = false;
};

}  // namespace systole::execute

#pragma once

#include <array>
#include <atomic>

#include "base/error.h"
#include "trace/context.h"
#include "trace/view_span.h"

namespace systole::trace {

// The kind of an error and the rank where it happened, or 0 for none. Until the code is first sent,
// it has no rank.
using FailureCode = int32_t;

// Something that went wrong on the device.
struct Failure {
  explicit Failure(Error error, ThreadId thread = context.thread)
      : error(std::move(error)), thread(thread) {}

  Error error;
  // Other threads see it only if they read a value that it spoiled.
  ThreadId thread;
  std::atomic<bool> reported = false;
  // Whether its thread has had another error since. The batch that both came from has then been
  // given up, and this one must not stop the next.
  bool overtaken = false;
  // Set if it came in a collective.
  FailureCode code = 0;
};
using FailurePtr = std::shared_ptr<Failure>;
using Failures = std::vector<FailurePtr>;

// The outcome of all the checks that a value depends on. It settles with the launch that made it.
struct ErrorState {
  bool settled = false;
  Failures failures;
  std::array<std::shared_ptr<ErrorState>, 2> parents;
  // Until it settles: the part of the first parent's value that is read, or that the second
  // parent's is written to.
  ViewSpan view;
  // By failure: the bytes that it spoiled. Empty if each spoiled all.
  std::vector<ByteRanges> spoiled;
  // Until it settles: whether its node has checks, so that it can fail though its parents pass.
  bool awaits_checks = false;

  bool passed() const { return settled && failures.empty(); }
  bool failed() const { return settled && !failures.empty(); }
  bool is_partial() const { return settled ? !spoiled.empty() : view.is_written; }
  // Takes over the failures of its parents, which have settled.
  void settle();
  // All of them, if the view is empty.
  Failures failures_in(const ViewSpan& part) const;
};
using ErrorStatePtr = std::shared_ptr<ErrorState>;

ErrorStatePtr failed_with(FailurePtr failure);

// Throws the first, if there is any. All then count as reported.
void raise_failures(const Failures& failures);

}  // namespace systole::trace

#pragma once

#include <map>
#include <set>

#include "trace/tape.h"

namespace systole::execute {

using namespace trace;

// A device's failures that nobody has been told of, and its failed launches. The device's lock
// guards it.
class FailureLog {
 public:
  FailurePtr add(const Error& error, ThreadId thread);
  // For a code that came in a collective. One bad batch may spoil many of those, so they share a
  // failure until it has been raised.
  FailurePtr receive(FailureCode code, const std::string& collective, ThreadId thread);

  Failures unread(ThreadId thread) const;
  // Those of them that have to stop a training step.
  Failures pending(ThreadId thread) const;
  // The thread has given up its batch, so its failures so far must not stop its next step.
  void overtake(ThreadId thread);
  // A thread that has been told of a lack of memory is not told again by the work that it recorded
  // before.
  void excuse_memory(ThreadId thread, bool excused);
  bool excuses_memory(ThreadId thread) const { return excused_.contains(thread); }
  // Whether any device's log excuses any thread. It takes no lock, so each op can ask.
  static bool any_excuse() { return excuse_count_.load(std::memory_order_relaxed) > 0; }

  // For a launch that the plugin took and then failed. `latest` is the last one made so far.
  void note_failed_launch(LaunchId launch, LaunchId latest, const Error& error,
                          const std::string& program, ThreadId thread);
  // For one that fails because an input has.
  void note_failed_launch(LaunchId launch, ErrorStatePtr inherited);
  // Null unless it is known to have failed.
  ErrorStatePtr errors_of(LaunchId launch) const;
  ErrorStatePtr errors_of(Arrival& arrival);
  // Gives an array the failure of the launch or the copy that made it, if that had one.
  void apply_to(Array& array);
  // As far as is known by now.
  bool has_failed(Array& array);
  bool has_failed_input(const Tape& tape);

 private:
  static inline std::atomic<size_t> excuse_count_ = 0;
  Failures unread_;
  std::set<ThreadId> excused_;
  std::map<LaunchId, ErrorStatePtr> failed_launches_;
  // The plugin hands an error on to the launches that wait for the results. So up to the last one
  // that was in flight then, the same message is still one failure.
  std::string last_message_;
  LaunchId last_follower_;
};

}  // namespace systole::execute

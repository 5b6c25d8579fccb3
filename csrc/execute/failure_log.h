#pragma once

#include <map>
#include <set>

#include "trace/array.h"

namespace systole::graph {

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
  void overtake(ThreadId thread);
  // A thread that has been told of a lack of memory is not told again by the work that it recorded
  // before.
  void excuse_memory(ThreadId thread, bool excused);

  // For a launch that the plugin took and then failed. `latest` is the last one made so far.
  void note_failed_launch(uint64_t launch, uint64_t latest, const Error& error,
                          const std::string& program, ThreadId thread);
  // Gives an array the failure of its launch, if that had one.
  void apply_failed_launch(Array& array) const;
  // As far as is known by now.
  bool has_failed(Array& array) const;

 private:
  Failures unread_;
  std::set<ThreadId> excused_;
  std::map<uint64_t, VerdictPtr> failed_launches_;
  // The plugin hands an error on to the launches that wait for the results: it is still one
  // failure.
  std::string last_message_;
  uint64_t last_follower_ = 0;
};

}  // namespace systole::graph

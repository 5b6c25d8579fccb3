#pragma once

#include <mutex>
#include <unordered_map>

#include "trace/tape.h"

namespace systole::graph {

class Device;

// Keeps the arrays that a training step overwrites, until it is clear that the step does not fail.
// Keeping an array stops its buffer from being donated, so the step's launches wait for that
// moment, and then run the same programs, in the same memory, as with no savepoint.
//
// None of its methods is called under the device's lock, unless it says so.
class Savepoint {
 public:
  enum class Phase : uint8_t {
    // Of gradients. Each is given up at the launch that overwrites it, if nothing has failed so
    // far.
    backward,
    // Of weights and state. All are kept until every program of the step is known to run.
    optimizer
  };

  Savepoint(Device& device, Phase phase, const std::vector<ArrayPtr>& arrays);
  ~Savepoint();
  Savepoint(const Savepoint&) = delete;
  Savepoint& operator=(const Savepoint&) = delete;

  // Call once the step is recorded. Raises any failure that its thread has not been told of. If it
  // returns, each value of the step either has a failed verdict by now or will pass.
  void vet();
  // Gives up the arrays, and launches what waited for that.
  void commit();
  // Under the device's lock: an array that it was given, or null if the buffer has been donated.
  ArrayPtr saved(const Array* array) const;
  // Call once the storages have their arrays back. Drops the work that nobody wants any more.
  void abandon();

 private:
  friend class Device;
  using Lock = std::unique_lock<std::mutex>;

  // These run under the device's lock.
  bool keeps(const Array& array) const { return arrays_.contains(&array); }
  bool is_overwritten_by(const Tape& tape) const;
  bool prepare(Lock& lock);
  bool has_doubtful_work() const;
  void release();

  Device& device_;
  const Phase phase_;
  const ThreadId thread_ = current_thread;
  std::unordered_map<const Array*, ArrayPtr> arrays_;
};

}  // namespace systole::graph

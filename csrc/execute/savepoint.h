#pragma once

#include "execute/device.h"

namespace systole::execute {

// Keeps the arrays that a training step overwrites, until it is clear that the step does not fail.
// An array that is kept cannot give up its buffer, so the step's launches wait for that moment, and
// then run the same programs, in the same memory, as with no savepoint.
//
// None of its methods is called under the device's lock, unless it says so.
class Savepoint {
 public:
  using Phase = Step::Phase;

  Savepoint(Device& device, Phase phase, const std::vector<ArrayPtr>& arrays);
  ~Savepoint();
  Savepoint(const Savepoint&) = delete;
  Savepoint& operator=(const Savepoint&) = delete;

  // Call once the step is recorded. Raises any failure that its thread has not been told of. If it
  // returns, each value of the step is either known to have failed, or will pass.
  void validate();
  // Under the device's lock: whether it was given the array, or an optimizer's step has written
  // that over one that it was given. Only those keep their values if the step is skipped after
  // `commit`.
  bool follows(const Array& array) const { return array.step == step_->id; }
  // Waits for the launches before the step, and raises their failures.
  void rule_out_skipping();
  // Gives up the arrays, and launches what waited for that.
  void commit();
  // Under the device's lock: an array that it was given, or null if the buffer has been donated.
  ArrayPtr saved(const Array* array) const;
  // Call once the storages have their arrays back. Drops the work that nobody wants any more.
  void abandon();

 private:
  bool is_in_doubt(const DeviceLock& lock, const Job& job) const;
  void settle(DeviceLock& lock, JobId last);
  void fit_programs(DeviceLock& lock);

  Device& device_;
  const StepPtr step_;
  JobId last_job_before_;
};

}  // namespace systole::execute

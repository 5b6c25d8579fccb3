#pragma once

#include "execute/recorder.h"

namespace systole::execute {

// One chip. Its ops go from the recorder through the scheduler to the launch queue, in one order
// for all threads. One lock guards those parts, the failure log, and the device's arrays and
// storages. Call the methods without it: they take it as needed, and release it while they wait.
class Device {
 public:
  Device(int index, PJRT_Device* handle, Executor& executor, compile::ProgramCache& programs,
         Memos& memos);

  int index() const { return resources_.index; }
  PJRT_Device* handle() const { return resources_.handle; }
  pjrt::Chip chip() const { return executor().client.chip(handle()); }
  const Executor& executor() const { return resources_.executor; }
  MemoryLedger& memory() { return resources_.memory; }

  ArrayPtr upload(hlo::TypePtr type, const void* data);
  // These raise the failures that the array depends on. A download fetches all of it, but only the
  // part that is `needed` has to be sound.
  void download(const ArrayPtr& array, void* destination, const ViewSpan& needed = {});
  ArrayPtr copy_to(const ArrayPtr& array, Device& other);

  // Whether the open tape has reached its bound.
  bool is_full() const { return recorder_.is_full(); }
  // Launches all that is recorded, and returns the latest launch.
  LaunchId flush(Cut cut);
  // Launches all that is recorded, and then a collective as a program of its own.
  ArrayPtr run_alone(const Op& op, hlo::FragmentPtr fragment, const ArrayPtr& input,
                     std::span<const int32_t> words, RendezvousPtr rendezvous,
                     const TapeSettings& settings);
  bool finished(LaunchId launch);
  void wait(LaunchId launch);
  // Finishes all work, and raises a failure of this thread's that nobody has read yet.
  void synchronize();
  // Drops what is not launched yet, and waits for the rest.
  void shut_down();

 private:
  friend class DeviceLock;

  DeviceResources resources_;
  std::mutex mutex_;
  FailureLog failures_;
  LaunchQueue launches_;
  Scheduler scheduler_;
  Recorder recorder_;
};

// Holds a device's lock, and is the only way to its parts.
class DeviceLock : public Lock {
 public:
  explicit DeviceLock(Device& device) : Lock(device.mutex_), device_(device) {}

  Device& device() const { return device_; }
  Recorder& recorder() const { return device_.recorder_; }
  Scheduler& scheduler() const { return device_.scheduler_; }
  LaunchQueue& launches() const { return device_.launches_; }
  FailureLog& failures() const { return device_.failures_; }

  // Whether it is known to have been made, and to have passed all its checks.
  bool is_sound(Array& array) const {
    return !failures().has_failed(array) && array.buffer && !launches().is_in_flight(array.launch);
  }

  // These release the lock while they wait.
  void flush(Cut cut);
  // Raises its failures. Returns whether the open tape had to be cut for it.
  bool wait_for(Array& array, const ViewSpan& needed = {});
  // For a thread that has had an error: finishes all work, so that no more come of that batch.
  void recover();

 private:
  Device& device_;
};

// A DeviceLock with a tape to record on: the device's own, or that of the thread's capture. Slots
// mean nothing after a cut, so the lock is held throughout, and nothing here may wait.
class Recording : public DeviceLock {
 public:
  Recording(Device& device, const TapeSettings& settings);

  Tape& tape() const { return tape_; }
  // As Tape::record. The node stands for `weight` ops.
  Slot record(const Op& op, hlo::FragmentPtr fragment, std::span<const Slot> operands,
              std::span<const int32_t> words = {},
              hlo::Precision precision = hlo::Precision::highest, int64_t weight = 1) const;

 private:
  Tape& tape_for(const TapeSettings& settings) const;

  Tape& tape_;
};

}  // namespace systole::execute

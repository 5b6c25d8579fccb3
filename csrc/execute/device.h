#pragma once

#include "execute/recorder.h"

namespace systole::execute {

// One chip. Its ops go from the recorder through the job queue and the launcher to the launch
// queue, in one order for all threads. One lock guards its parts, and its arrays and storages. Call
// the methods without it: they take it as needed, and release it whenever they may block.
class Device {
 public:
  Device(int index, PJRT_Device* handle, Executor& executor, compile::ProgramCache& programs,
         Memos& memos);

  int index() const { return resources_.index; }
  PJRT_Device* handle() const { return resources_.handle; }
  pjrt::Chip chip() const { return executor().client.chip(handle()); }
  const Executor& executor() const { return resources_.executor; }
  MemoryLedger& memory() { return resources_.memory; }

  MemoryReport memory_report();

  // As pjrt::Client::upload.
  ArrayPtr upload(hlo::TypePtr type, const void* data,
                  const std::shared_ptr<const void>& lender = nullptr);
  // These raise the failures that the array depends on. A download fetches all of it, but only the
  // part that is `needed` has to be sound. As on CUDA, the thread's earlier copies then have ended.
  void download(const ArrayPtr& array, HostMemory destination, const ViewSpan& needed = {});
  ArrayPtr copy_to(const ArrayPtr& array, Device& other);
  // Returns at once. Whatever waits for the copy raises its failure.
  void start_download(const ArrayPtr& array, HostMemory destination);
  // Waits for the copies that write this memory of the host's, or with `will_write`, that use it.
  void finish_copies_of(std::span<const std::byte> host, bool will_write);

  // Whether the open tape has reached its bound.
  bool is_full() const { return recorder_.is_full(); }
  // Sends all that is recorded on its way.
  void flush(Cut cut);
  // Launches all that is recorded, and then a collective as a program of its own.
  ArrayPtr run_alone(const Op& op, hlo::FragmentPtr fragment, const ArrayPtr& input,
                     std::span<const int32_t> words, RendezvousPtr rendezvous,
                     const TapeSettings& settings);

  // These are for events, and cover launches and copies alike.
  Milestone milestone();
  bool has_passed(const Milestone& milestone);
  void wait_for(const Milestone& milestone);
  // Calls back, on any thread, once all that is recorded has finished.
  void when_idle(std::function<void()> callback);

  // Finishes all launches.
  void finish(Cut cut);
  // Finishes all work, and raises a failure of this thread's that nobody has read yet.
  void synchronize();
  // Waits for what is under way. What is still queued runs only if something needs it.
  void shut_down();

 private:
  friend class DeviceLock;

  DeviceResources resources_;
  std::mutex mutex_;
  Waits waits_;
  FailureLog failures_;
  JobQueue queue_;
  LaunchQueue launches_;
  Launcher launcher_;
  Transfers transfers_;
  Repadder repadder_;
  Recorder recorder_;
  // Last, so that its thread ends first.
  Scheduler scheduler_;
};

// Holds a device's lock, and is the only way to its parts.
class DeviceLock : public Lock {
 public:
  explicit DeviceLock(Device& device) : Lock(device.mutex_), device_(device) {}

  Device& device() const { return device_; }
  Recorder& recorder() const { return device_.recorder_; }
  JobQueue& queue() const { return device_.queue_; }
  Launcher& launcher() const { return device_.launcher_; }
  Waits& waits() const { return device_.waits_; }
  Scheduler& scheduler() const { return device_.scheduler_; }
  LaunchQueue& launches() const { return device_.launches_; }
  FailureLog& failures() const { return device_.failures_; }

  // Whether it is known to have been made, and to have passed all its checks.
  bool is_sound(Array& array) const {
    return !failures().has_failed(array) && array.buffer && !launches().is_in_flight(array.launch);
  }

  // A new array with these elements, which are uploaded at their turn.
  ArrayPtr queue_upload(hlo::TypePtr type, std::vector<std::byte> elements) const;

  // These release the lock while they wait.
  void flush(Cut cut);
  void finish(Cut cut);
  // Until it has its buffer, and until its elements are there, or it is known that they never will
  // be. The first returns whether the open tape had to be cut.
  bool wait_for_buffer(Array& array, Cut cut);
  void wait_for_elements(Array& array, Cut cut);
  // As the second, and then raises its failures.
  void wait_for(Array& array, const ViewSpan& needed = {});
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

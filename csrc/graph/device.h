#pragma once

#include <deque>

#include "graph/bounder.h"
#include "graph/checks.h"
#include "graph/cut_policy.h"
#include "graph/memory.h"
#include "graph/program_cache.h"

namespace systole::graph {

// While this is set, the thread records here and on no device, and so can read no result.
inline Tape*& captured_tape() {
  thread_local Tape* tape = nullptr;
  return tape;
}

// One chip: its pending ops, and the one order in which its programs run, for all threads.
// No wait holds its lock.
class Device {
 public:
  Device(int index, PJRT_Device* handle, const pjrt::Client& client, ProgramCache& programs);

  // Access to the open tape, and to the storages on this device, under the device's lock.
  class Recorder {
   public:
    explicit Recorder(Device& device)
        : device_(device),
          lock_(device.mutex_),
          tape_(captured_tape() != nullptr ? *captured_tape() : *device.open_) {}
    Device& device() const { return device_; }
    Tape& tape() const { return tape_; }
    Slot record(const Op& op, hlo::FragmentPtr fragment, std::span<const Slot> operands,
                std::span<const int32_t> words = {},
                hlo::Precision precision = hlo::Precision::highest, int64_t weight = 1);
    void mark(Array& array, const Mark& mark) const { device_.bounder_.mark(array, mark); }
    // Makes every size new again.
    void forget_sizes() const { device_.bounder_.forget(); }

   private:
    Device& device_;
    std::lock_guard<std::mutex> lock_;
    Tape& tape_;
  };

  int index() const { return index_; }
  PJRT_Device* handle() const { return handle_; }
  std::string kind() const;
  MemoryLedger& memory() { return memory_; }

  ArrayPtr upload(hlo::TypePtr type, const void* data);
  // These raise the failures that the array depends on.
  void download(const ArrayPtr& array, void* destination);
  ArrayPtr copy_to(const ArrayPtr& array, Device& other);

  // Whether the open tape has reached its bound.
  bool full() const { return full_.load(std::memory_order_relaxed); }
  // Launches all that is recorded, and returns the number of the latest launch.
  uint64_t flush(Cut cut);
  // Launches all that is recorded, and then a collective as a program of its own.
  ArrayPtr run_alone(const Op& op, hlo::FragmentPtr fragment, const ArrayPtr& input,
                     MeetingPtr meeting);
  bool finished(uint64_t launch);
  void wait(uint64_t launch);
  // Calls back, on any thread, once what has been launched is finished.
  void when_idle(std::function<void()> callback);
  // Finishes all work, and raises a failure that nobody has read yet.
  void synchronize();
  // Drops what is not launched yet, and waits for the rest.
  void shut_down();
  // For a launch that will never finish: from now on this error ends every launch and every wait.
  void give_up(const Error& error);

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Sealed {
    std::unique_ptr<Tape> tape;
    Cut cut;
    int64_t options_id;
    ProgramPtr program = nullptr;
    // The number of its program to be, and whether the observer has let that through.
    int64_t number = 0;
    bool approved = false;
    std::vector<Move> moves = {};
  };
  struct Launch {
    uint64_t number;
    pjrt::Event done;
    std::unique_ptr<Checks> checks;
    int64_t bytes;
    // Destroying one of these would block until the launch is finished.
    std::vector<pjrt::Buffer> donated = {};

    // The event still to wait for, if any.
    const pjrt::Event* unfinished() const;
  };

  void seal(Cut cut);
  void flush(Lock& lock, Cut cut);
  void launch_oldest(Lock& lock);
  void move_inputs(Lock& lock);
  void announce_oldest(Lock& lock);
  void launch(const Tape& tape, const Program& program);
  void abandon_oldest(const Error& error, const VerdictPtr& cause);
  void retire_finished();
  void wait(Lock& lock, uint64_t launch);
  // Returns whether that took a cut.
  bool wait_for_array(Lock& lock, const Array& array);
  VerdictPtr failed(const Error& error);
  void remember(FailurePtr failure);
  void recycle_oldest();

  const int index_;
  const pjrt::Client& client_;
  PJRT_Device* const handle_;
  ProgramCache& programs_;
  MemoryLedger memory_;

  std::mutex mutex_;
  std::unique_ptr<Tape> open_ = std::make_unique<Tape>(), spare_;
  CutPolicy policy_;
  Bounder bounder_;
  std::atomic<bool> full_ = false;
  std::atomic<int64_t> recently_uploaded_bytes_ = 0;
  std::deque<Sealed> sealed_;
  std::deque<Launch> in_flight_;
  int64_t bytes_in_flight_ = 0;
  uint64_t launch_count_ = 0;
  std::vector<FailurePtr> unread_;
  FailurePtr failed_launch_;
  std::optional<Error> given_up_;
  std::vector<std::weak_ptr<Signal>> sleepers_;
  // Kept between launches for their capacity.
  std::vector<PJRT_Buffer*> arguments_, results_;
  std::vector<int32_t> words_;
  Type words_type_{i32, {0}};
};

}  // namespace systole::graph

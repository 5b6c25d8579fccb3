#pragma once

#include <deque>

#include "compile/program_cache.h"
#include "dynamic/bounder.h"
#include "execute/checks.h"
#include "execute/failure_log.h"
#include "execute/memory.h"
#include "execute/savepoint.h"
#include "trace/cut_policy.h"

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
    // As far as is known by now.
    bool has_failed(Array& array) const { return device_.failures_.has_failed(array); }
    // Whether it is known to have been made, and to have passed all its checks.
    bool is_sound(Array& array) const {
      return !has_failed(array) && array.buffer && !device_.is_in_flight(array.launch);
    }
    FailureLog& failures() const { return device_.failures_; }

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
  // These raise the failures that the array depends on. A download fetches all of it, but with a
  // window only that part has to be sound.
  void raise_if_failed(const ArrayPtr& array);
  void download(const ArrayPtr& array, void* destination, const Window& needed = {});
  ArrayPtr copy_to(const ArrayPtr& array, Device& other);

  // Whether the open tape has reached its bound.
  bool full() const { return full_.load(std::memory_order_relaxed); }
  // Launches all that is recorded, and returns the number of the latest launch. During an
  // optimizer's step, a cut that nobody waits for launches nothing that overwrites its savepoint.
  uint64_t flush(Cut cut);
  // Launches all that is recorded, and then a collective as a program of its own.
  ArrayPtr run_alone(const Op& op, hlo::FragmentPtr fragment, const ArrayPtr& input,
                     std::span<const int32_t> words, MeetingPtr meeting);
  bool finished(uint64_t launch);
  void wait(uint64_t launch);
  // Calls back, on any thread, once what has been launched is finished.
  void when_idle(std::function<void()> callback);
  // Finishes all work, and raises a failure of this thread's that nobody has read yet.
  void synchronize();
  // Call when a tensor did not fit, and `recover` before the thread's next op.
  void note_refusal();
  // For a thread that has had an error: finishes all work, so that no more come of that batch.
  void recover();
  // Drops what is not launched yet, and waits for the rest.
  void shut_down();
  // For a launch that will never finish: from now on this error ends every launch and every wait.
  void give_up(const Error& error);

 private:
  friend class Savepoint;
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
    std::string users_line = {};
    // Set while its donors assume that this savepoint gives up its arrays.
    const Savepoint* counts_on = nullptr;

    void reopen();
  };
  struct Launch {
    uint64_t number;
    pjrt::Event done;
    std::unique_ptr<Checks> checks;
    int64_t bytes;
    ProgramPtr program;
    ThreadId thread;
    // Whether a launch that uses its results should first see it end.
    bool is_trial;
    // Destroying one of these would block until the launch is finished.
    std::vector<pjrt::Buffer> donated = {};

    // The event still to wait for, if any.
    const pjrt::Event* unfinished() const;
  };

  void seal(Cut cut);
  void flush(Lock& lock, Cut cut);
  bool is_held_back(const Sealed& sealed) const;
  void launch_oldest(Lock& lock);
  bool seal_oldest(Lock& lock);
  void move_inputs(Lock& lock);
  bool make_ready(Lock& lock, Sealed& sealed);
  void announce(Lock& lock, Sealed& sealed);
  void launch(const Tape& tape, const ProgramPtr& program);
  void split(size_t position, const std::optional<Error>& cause);
  void abandon_oldest(const Error& error, const VerdictPtr& cause);
  void retire_finished();
  void wait(Lock& lock, uint64_t launch);
  bool is_in_flight(uint64_t launch) const {
    return !in_flight_.empty() && in_flight_.front().number <= launch;
  }
  // Waits until no failure can come to light in what has been launched. Returns whether it did
  // wait.
  bool wait_for_checks(Lock& lock);
  // Returns whether that took a cut.
  bool wait_for_array(Lock& lock, Array& array, const Window& needed = {});
  bool has_failed_input(const Tape& tape) const;
  void recover(Lock& lock);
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
  // The last launch that may have a new failure, and the last that may have inherited a known one.
  uint64_t last_checked_ = 0, last_tainted_ = 0;
  FailureLog failures_;
  std::vector<const Savepoint*> savepoints_;
  std::optional<Error> given_up_;
  std::vector<std::weak_ptr<Signal>> sleepers_;
  // Kept between launches for their capacity.
  std::vector<PJRT_Buffer*> arguments_, results_;
  std::vector<int32_t> words_;
  Type words_type_{i32, {0}};
};

}  // namespace systole::graph

#pragma once

#include "compile/program_cache.h"
#include "dynamic/bounder.h"
#include "execute/launch_queue.h"

namespace systole::execute {

// The arrays that a savepoint keeps, which the scheduler must not donate before their time.
struct SavedArrays {
  enum class Phase : uint8_t {
    // Of gradients. Each is given up at the launch that overwrites it, if nothing has failed so
    // far.
    backward,
    // Of weights and state. All are kept until every program of the step is known to run.
    optimizer
  };

  bool has(const Array& array) const { return arrays.contains(&array); }
  bool are_overwritten_by(const Tape& tape) const;

  Phase phase;
  ThreadId thread;
  std::unordered_map<const Array*, ArrayPtr> arrays = {};
};

// A tape between its cut and its launch.
struct Job {
  // In order. A tape that has a program already goes from `sealed` to `compiling`.
  enum class Stage : uint8_t {
    // Some inputs need other padding first.
    repadding,
    // It is sealed only at its turn, when the tapes before it have let go of what it can take over.
    unsealed,
    // Its outputs, donors and key are settled.
    sealed,
    // The listeners have heard that it needs a new program, and none has objected.
    announced,
    // It has its program, which may be compiled by now.
    compiling
  };

  std::unique_ptr<Tape> tape;
  Cut cut;
  Stage stage = Stage::unsealed;
  std::vector<dynamic::Repadding> repaddings = {};
  // Set if it was sealed early, on the assumption that these will be given up.
  const SavedArrays* counts_on = nullptr;
  // From `announced` on.
  ProgramId new_program = {};
  std::string users_line = {};
  compile::ProgramPtr program = nullptr;
};

// Takes a device's tapes from their cut to their launch, in order. It has no thread: whichever
// thread needs the launches does the work. The device's lock guards it, and each method that takes
// a Lock may release it, after which the jobs may have changed.
class Scheduler {
 public:
  Scheduler(DeviceResources& device, compile::ProgramCache& programs, LaunchQueue& launches,
            FailureLog& failures)
      : device_(device), programs_(programs), launches_(launches), failures_(failures) {}

  // An empty tape, with the capacity of an earlier one if there is one.
  std::unique_ptr<Tape> blank_tape();
  void add(std::unique_ptr<Tape> tape, Cut cut, std::vector<dynamic::Repadding> repaddings);
  // Launches all the jobs. But a cut that nobody waits for stops at one that would overwrite what
  // an optimizer's step has saved.
  void launch_all(Lock& lock, Cut cut);

  void keep(const SavedArrays& saved) { saved_.push_back(&saved); }
  // The jobs that still count on them are sealed anew.
  void stop_keeping(const SavedArrays& saved);

  // The steps, for a savepoint that has to take jobs ahead of their turn.
  std::deque<Job>& jobs() { return jobs_; }
  void repad_oldest(Lock& lock);
  // Returns true if the sealed job has a compiled program that fits, and throws if it cannot get
  // one. Otherwise this has released the lock.
  bool make_ready(Lock& lock, Job& job);
  // Replaces a job by its halves. The cause is its own, or absent if one of its inputs has failed.
  void split(size_t position, const std::optional<Error>& cause);

 private:
  bool is_held_back(const Job& job) const;
  void advance_oldest(Lock& lock);
  bool seal_oldest(Lock& lock);
  void announce(Lock& lock, Job& job);
  void launch_oldest(Lock& lock);
  void abandon_oldest(const Error& error, const ErrorStatePtr& inherited = nullptr);
  bool replace_failed_inputs(const Tape& tape);
  void remove_oldest();

  DeviceResources& device_;
  compile::ProgramCache& programs_;
  LaunchQueue& launches_;
  FailureLog& failures_;
  std::deque<Job> jobs_;
  std::vector<const SavedArrays*> saved_;
  std::unique_ptr<Tape> spare_;
};

}  // namespace systole::execute

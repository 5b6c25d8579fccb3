#pragma once

#include <list>

#include "execute/memory.h"

namespace systole::execute {

// A backward pass or an optimizer's step, with the arrays that its savepoint keeps. Its tapes are
// sealed as if those were given up already. A launch that comes before they are gets copies.
struct Step {
  enum class Phase : uint8_t {
    // Saves gradients. Each is given up at the launch that overwrites it, if nothing has failed so
    // far.
    backward,
    // Saves weights and state. All are kept until every program of the step is known to run.
    optimizer
  };

  bool has_saved(const Array& array) const { return saved.contains(&array); }
  bool has_saved_donor_of(const Tape& tape) const;
  // Marks the outputs that overwrite this step's tensors, and returns whether there are any.
  bool follow_writes(const Tape& tape) const;

  Phase phase;
  ThreadId thread;
  std::unordered_map<const Array*, ArrayPtr> saved = {};
  StepId id = {};
  bool is_open = false;

  // The rest is for an optimizer's step once it has given up its arrays: its last job, whether the
  // launches before it are known to have ended, and why it is skipped, if it is.
  JobId committed_at = {};
  bool has_passed_gate = false;
  ErrorStatePtr failure = nullptr;
};
using StepPtr = std::shared_ptr<Step>;

// Work other than a launch that has to take its turn, such as a copy.
struct Task {
  // It releases the lock around any call that may block. If it throws, it may be run again.
  std::function<void(Lock&)> run;
  std::function<void(const Error&)> fail = nullptr;
};

// A sealed tape or a task, between its cut and its turn.
struct Job {
  // The halves of a tape share it.
  JobId id;
  std::unique_ptr<Tape> tape;
  Task task = {};
  Cut cut = Cut::op;
  Departures departures = 0;
  // As of the cut: what tensors took, what that left free, and what had been uploaded for it.
  int64_t tensor_bytes = 0, spare_bytes = 0, upload_bytes = 0;
  // Its share of how far the host is ahead.
  int64_t weight = 0;
  // The optimizer's step whose tensors it overwrites.
  StepPtr step = nullptr;

  // Whether the listeners have heard of it. A tape then has its program, which may still compile.
  bool is_announced = false;
  compile::ProgramPtr program = nullptr;
  // For an optimizer's update: the upload of its scalars.
  pjrt::CompletionPtr scalars_sent = nullptr;
  // A launch that has to finish first.
  LaunchId waits_for = {};
  // Whether it has run out of memory once, and waited for all the launches before it.
  bool has_drained = false;
};

// A device's jobs, oldest first. All that decides a tape's program is settled as it joins, so which
// programs are made does not depend on how far the device has got. The device's lock guards it.
class JobQueue {
 public:
  using Jobs = std::list<Job>;

  explicit JobQueue(const MemoryLedger& memory) : memory_(memory) {}

  // An empty tape, with the capacity of an earlier one if there is one.
  std::unique_ptr<Tape> blank_tape();
  // Seals it, and drops it if it has no work.
  void add(std::unique_ptr<Tape> tape, Cut cut, Departures departures = 0);
  JobId add(Task task, int64_t host_bytes = 0);
  // Call once all the parts of a cut have been added.
  void end_cut(Cut cut, int64_t upload_bytes);
  // A place in the order, for something that needs no job.
  JobId new_id() { return ++latest_; }
  Jobs::iterator remove(Jobs::iterator job);

  Jobs& jobs() { return jobs_; }
  JobId latest() const { return latest_; }
  JobId last_collective() const { return last_collective_; }
  // Whether that job and all before it have had their turn.
  bool is_past(JobId id) const { return jobs_.empty() || jobs_.front().id > id; }
  // If the host is too far ahead, the job that it should wait for.
  JobId overflow() const;

  void open(const StepPtr& step);
  void close(const StepPtr& step);
  const std::vector<StepPtr>& open_steps() const { return open_steps_; }

 private:
  void recycle(std::unique_ptr<Tape> tape);
  void add_weight(Job& job, int64_t weight);

  const MemoryLedger& memory_;
  Jobs jobs_;
  int64_t weight_ = 0;
  JobId latest_, last_collective_;
  StepId last_step_;
  std::vector<StepPtr> open_steps_;
  std::unique_ptr<Tape> spare_;
};

}  // namespace systole::execute

#include "execute/savepoint.h"

namespace systole::execute {
namespace {

using Stage = Job::Stage;

// Products and foreign code are what a plugin may compile and then refuse to run.
bool may_fail_at_first_launch(const Tape& tape) {
  return std::ranges::any_of(tape.nodes(), [](const Node& node) {
    return node.fragment->has_matmul || !hlo::library::callees(node.fragment->function).empty();
  });
}

}  // namespace

Savepoint::Savepoint(Device& device, Phase phase, const std::vector<ArrayPtr>& arrays)
    : device_(device), saved_{phase, context.thread} {
  saved_.arrays.reserve(arrays.size());
  for (const ArrayPtr& array : arrays) saved_.arrays.emplace(array.get(), array);
  DeviceLock lock(device_);
  // In one program with the update, a check would come too late to decide on donation.
  if (phase == Phase::optimizer && lock.recorder().tape().has_new_checks())
    lock.flush(Cut::optimizer);
  if (!arrays.empty()) lock.scheduler().keep(saved_);
}

Savepoint::~Savepoint() {
  if (!pjrt::in_forked_child()) release(DeviceLock(device_));
}

void Savepoint::release(const DeviceLock& lock) {
  lock.scheduler().stop_keeping(saved_);
  saved_.arrays.clear();
}

void Savepoint::validate() {
  const bool is_optimizer = saved_.phase == Phase::optimizer;
  DeviceLock lock(device_);
  if (is_optimizer) lock.recorder().cut(Cut::optimizer);
  lock.launches().wait_for_checks(lock);
  raise_failures(lock.failures().pending(saved_.thread));
  const bool is_prepared = !is_optimizer || prepare_jobs(lock);
  // Another thread may have launched some of it meanwhile.
  lock.launches().wait_for_checks(lock);
  if (!is_prepared || has_doubtful_work(lock)) {
    // Only running it can tell. Its results get buffers of their own.
    lock.flush(is_optimizer ? Cut::optimizer : Cut::backward);
    lock.launches().wait_for_checks(lock);
  }
  raise_failures(lock.failures().pending(saved_.thread));
}

bool Savepoint::has_doubtful_work(const DeviceLock& lock) const {
  const auto is_doubtful = [&](const Tape& tape) {
    return tape.has_new_checks() || lock.failures().has_failed_input(tape);
  };
  return (saved_.phase == Phase::backward && is_doubtful(lock.recorder().tape())) ||
         std::ranges::any_of(lock.scheduler().jobs(),
                             [&](const Job& job) { return is_doubtful(*job.tape); });
}

// Gives each job the program that it will run once the arrays are given up. Returns false if one of
// them may still fail.
bool Savepoint::prepare_jobs(DeviceLock& lock) {
  Scheduler& scheduler = lock.scheduler();
  // How many references to each array will have gone when the tape is launched.
  std::unordered_map<const Array*, int> gone;
  const auto leaving = [&](const Array& array) {
    const auto found = gone.find(&array);
    return (found != gone.end() ? found->second : 0) + (saved_.has(array) ? 1 : 0);
  };
  bool is_proven = true;
  for (size_t position = 0; position < scheduler.jobs().size();) {
    Job& job = scheduler.jobs()[position];
    Tape& tape = *job.tape;
    if (job.stage == Stage::repadding && position == 0) {
      scheduler.repad_oldest(lock);
      continue;
    }
    if (job.stage == Stage::repadding || tape.rendezvous() || tape.has_new_checks() ||
        lock.failures().has_failed_input(tape))
      return false;
    if (job.stage == Stage::unsealed) {
      tape.seal(leaving);
      job.stage = Stage::sealed;
      job.counts_on = &saved_;
    }
    try {
      if (tape.has_work() && !scheduler.make_ready(lock, job)) {
        // The lock was released, so the jobs may have changed.
        gone.clear();
        position = 0;
        continue;
      }
    } catch (const Error& error) {
      if (tape.nodes().size() == 1) return false;
      scheduler.split(position, error);
      continue;
    }
    if (job.program && !job.program->has_run && may_fail_at_first_launch(tape)) is_proven = false;
    for (const ArrayPtr& input : tape.inputs()) ++gone[input.get()];
    for (const Tape::Output& output : tape.outputs()) ++gone[tape.result(output).get()];
    ++position;
  }
  return is_proven;
}

void Savepoint::commit() {
  DeviceLock lock(device_);
  for (Job& job : lock.scheduler().jobs()) {
    if (job.counts_on == &saved_) job.counts_on = nullptr;
  }
  release(lock);
  if (saved_.phase == Phase::optimizer) lock.flush(Cut::optimizer);
}

ArrayPtr Savepoint::saved(const Array* array) const {
  const auto found = saved_.arrays.find(array);
  return found == saved_.arrays.end() || found->second->was_donated ? nullptr : found->second;
}

void Savepoint::abandon() {
  const DeviceLock lock(device_);
  release(lock);
  if (saved_.phase == Phase::backward || context.capture != nullptr) return;
  if (lock.recorder().tape().is_dead()) lock.recorder().tape().clear();
  // From the back, since a tape keeps the results of those before it wanted.
  std::deque<Job>& jobs = lock.scheduler().jobs();
  for (size_t i = jobs.size(); i-- > 0;) {
    if (jobs[i].stage != Stage::repadding && jobs[i].tape->is_dead())
      jobs.erase(jobs.begin() + static_cast<ptrdiff_t>(i));
  }
}

}  // namespace systole::execute

#include "execute/savepoint.h"

namespace systole::execute {
namespace {

// Products and foreign code are what a plugin may compile and then refuse to run.
bool may_fail_at_first_launch(const Tape& tape) {
  return std::ranges::any_of(tape.nodes(), [](const Node& node) {
    return node.fragment->has_matmul || !hlo::library::callees(node.fragment->function).empty();
  });
}

bool may_fail_a_check(const DeviceLock& lock, const Tape& tape) {
  return tape.has_new_checks() || lock.failures().has_failed_input(tape);
}

}  // namespace

Savepoint::Savepoint(Device& device, Phase phase, const std::vector<ArrayPtr>& arrays)
    : device_(device), step_(std::make_shared<Step>(phase, context.thread)) {
  step_->saved.reserve(arrays.size());
  for (const ArrayPtr& array : arrays) step_->saved.emplace(array.get(), array);
  DeviceLock lock(device_);
  // In one program with the update, a check would make that run on copies.
  if (phase == Phase::optimizer && lock.recorder().tape().has_new_checks())
    lock.flush(Cut::optimizer);
  last_job_before_ = lock.queue().latest();
  lock.queue().open(step_);
}

Savepoint::~Savepoint() {
  if (pjrt::in_forked_child()) return;
  const DeviceLock lock(device_);
  if (!step_->is_open) return;
  lock.queue().close(step_);
  lock.scheduler().reconsider();
}

void Savepoint::validate() {
  DeviceLock lock(device_);
  const bool is_optimizer = step_->phase == Phase::optimizer;
  if (is_optimizer) lock.flush(Cut::optimizer);
  settle(lock, is_optimizer ? last_job_before_ : lock.queue().latest());
  if (is_optimizer) {
    fit_programs(lock);
  } else if (may_fail_a_check(lock, lock.recorder().tape())) {
    lock.flush(Cut::backward);
  } else {
    return;
  }
  settle(lock, lock.queue().latest());
}

void Savepoint::rule_out_skipping() {
  DeviceLock lock(device_);
  lock.scheduler().wait_for(lock, last_job_before_);
  lock.launches().wait(lock, lock.launches().last_up_to(last_job_before_));
  raise_failures(lock.failures().pending(step_->thread));
}

// Whether only running it can tell.
bool Savepoint::is_in_doubt(const DeviceLock& lock, const Job& job) const {
  if (!job.tape) return false;
  if (!job.program || !job.program->compiled.is_set() || job.tape->rendezvous() ||
      may_fail_a_check(lock, *job.tape) || lock.launcher().obstacle_to(job))
    return true;
  // An update that ran for no better reason than that it is new would need copies of the weights.
  const bool is_update = step_->phase == Phase::optimizer && job.id > last_job_before_;
  return !job.program->has_run && (!is_update || may_fail_at_first_launch(*job.tape));
}

// Waits until the jobs up to `last` have no failure left to bring to light, and raises any.
void Savepoint::settle(DeviceLock& lock, JobId last) {
  for (;;) {
    lock.launches().retire_finished();
    JobId doubtful;
    for (const Job& job : lock.queue().jobs()) {
      if (job.id <= last && is_in_doubt(lock, job)) doubtful = job.id;
    }
    if (doubtful) {
      lock.scheduler().wait_for(lock, doubtful);
    } else if (!lock.launches().last_in_doubt()) {
      return raise_failures(lock.failures().pending(step_->thread));
    }
    lock.launches().wait(lock, lock.launches().last_in_doubt());
  }
}

// Waits for the step's programs, and halves those that cannot run while the weights are still safe.
void Savepoint::fit_programs(DeviceLock& lock) {
  JobQueue::Jobs& jobs = lock.queue().jobs();
  const JobId last = lock.queue().latest();
  for (auto job = jobs.begin(); job != jobs.end() && job->id <= last;) {
    const compile::ProgramPtr program = job->id > last_job_before_ ? job->program : nullptr;
    if (program && !program->compiled.is_set()) {
      lock.waits().wait(lock, program->compiled);
      job = jobs.begin();
      continue;
    }
    const std::optional<Error> obstacle =
        program ? lock.launcher().obstacle_to(*job) : std::nullopt;
    if (obstacle && job->tape->nodes().size() > 1 && !job->tape->rendezvous() &&
        &*job != lock.scheduler().current()) {
      lock.launcher().split(job, obstacle);
      lock.scheduler().reconsider();
      job = jobs.begin();
    } else {
      ++job;
    }
  }
}

void Savepoint::commit() {
  DeviceLock lock(device_);
  step_->committed_at = lock.queue().latest();
  lock.queue().close(step_);
  lock.scheduler().hand_over(lock);
}

ArrayPtr Savepoint::saved(const Array* array) const {
  const auto found = step_->saved.find(array);
  return found == step_->saved.end() || found->second->was_donated ? nullptr : found->second;
}

void Savepoint::abandon() {
  const DeviceLock lock(device_);
  lock.queue().close(step_);
  if (step_->phase == Phase::optimizer && context.capture == nullptr) {
    if (lock.recorder().tape().is_dead()) lock.recorder().tape().clear();
    // From the back, since a tape keeps the results of those before it wanted.
    JobQueue::Jobs& jobs = lock.queue().jobs();
    for (auto job = jobs.end(); job != jobs.begin();) {
      --job;
      if (job->tape && job->tape->is_dead() && &*job != lock.scheduler().current())
        job = lock.queue().remove(job);
    }
  }
  lock.scheduler().reconsider();
}

}  // namespace systole::execute

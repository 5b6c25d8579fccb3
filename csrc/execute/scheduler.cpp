#include "execute/scheduler.h"

#include <pthread.h>

#include <algorithm>

#include "base/invariant.h"
#include "trace/lines.h"
#include "trace/open_ended.h"

namespace systole::execute {
namespace {

// The CPU plugin runs a program that looks small inside the call, where Ctrl-C cannot reach.
bool may_launch_inline(const Executor& executor, const JobQueue::Jobs& jobs) {
  return executor.is_on_host &&
         (jobs.empty() || !jobs.front().tape || !trace::may_never_end(*jobs.front().tape));
}

// Of the oldest job. One with collectives needs those of its whole cut.
bool has_its_programs(const JobQueue::Jobs& jobs) {
  const Job& oldest = jobs.front();
  if (!oldest.is_announced || !oldest.tape || !oldest.tape->rendezvous())
    return oldest.is_announced;
  return std::ranges::none_of(jobs, [&](const Job& job) {
    return !job.is_announced && job.tape && job.tape->rendezvous() == oldest.tape->rendezvous();
  });
}

}  // namespace

Scheduler::~Scheduler() {
  if (!thread_.joinable()) return;
  Lock lock(mutex_);
  is_destroyed_ = true;
  lock.unlock();
  bell_->ring();
  thread_.join();
}

void Scheduler::announce(Lock& lock) {
  JobQueue::Jobs& jobs = queue_.jobs();
  const auto first_new = [&] {
    auto job = jobs.end();
    while (job != jobs.begin() && !std::prev(job)->is_announced) --job;
    return job;
  };
  for (auto job = first_new(); job != jobs.end();) {
    if (job->tape) job->program = device_.programs.find(*job->tape);
    if (job->tape && !job->program) {
      observe::Miss miss = device_.programs.describe_miss(*job->tape, job->cut);
      miss.departures = job->departures;
      const JobId id = job->id;
      std::vector<History> of_this_op;
      if (job->cut == Cut::op)
        std::ranges::transform(job->tape->nodes(), std::back_inserter(of_this_op), &Node::history);
      wake_thread();
      {
        const Unlocked unlocked(lock);
        lines::allow_more();
        lines::note(of_this_op);
        notify(&observe::Listener::missed, miss);
      }
      // Another thread may have taken it further meanwhile.
      job = first_new();
      if (job == jobs.end() || job->id != id) continue;
      launcher_.create_program(*job, miss.program, miss.users_line);
    }
    (job++)->is_announced = true;
  }
}

void Scheduler::hand_over(Lock& lock) {
  if (queue_.jobs().empty()) return;
  waits_.raise_if_given_up();
  announce(lock);
  if (!queue_.is_past(queue_.last_collective())) return wait_for(lock, queue_.last_collective());
  if (is_exiting_ || !device_.executor.runs_ahead()) return drain(lock);
  if (queue_.jobs().size() == 1 && may_launch_inline(device_.executor, queue_.jobs()))
    advance(lock);
  wake_thread();
  if (const JobId job = queue_.overflow()) run_until(lock, {job, /*is_needed=*/false});
}

void Scheduler::wait_for(Lock& lock, JobId job) {
  needed_ = std::max(needed_, job);
  run_until(lock, {job, /*is_needed=*/true});
}

void Scheduler::hurry(Lock& lock, JobId job) {
  needed_ = std::max(needed_, job);
  hand_over(lock);
}

bool Scheduler::is_held_back(const Job& job) const {
  if (!job.tape || job.id <= needed_) return false;
  return (job.step && job.step->is_open) ||
         std::ranges::any_of(queue_.open_steps(), [&](const StepPtr& step) {
           return step->phase == Step::Phase::optimizer && step->has_saved_donor_of(*job.tape);
         });
}

bool Scheduler::is_reached(const Goal& goal) const {
  return queue_.is_past(goal.job) || (!goal.is_needed && is_held_back(queue_.jobs().front()));
}

void Scheduler::run_until(Lock& lock, Goal goal) {
  if (is_exiting_ && !is_reached(goal)) {
    // No work must be under way when the process ends, and nothing will wait for it again.
    is_paused_ = false;
    device_.executor.compiler.resume();
    goal.job = queue_.latest();
  }
  while (!is_reached(goal)) {
    announce(lock);
    if (is_reached(goal) || (may_launch_inline(device_.executor, queue_.jobs()) && advance(lock)))
      continue;
    wake_thread();
    if (!is_reached(goal)) sleep(lock, goal);
  }
  wake_thread();
}

void Scheduler::sleep(Lock& lock, const Goal& goal) {
  const auto signal = std::make_shared<Signal>();
  sleepers_.emplace_back(goal, signal);
  waits_.wait(lock, *signal);
}

bool Scheduler::can_advance() const {
  const JobQueue::Jobs& jobs = queue_.jobs();
  return !jobs.empty() && !is_busy_ && !is_paused_ && !waits_.has_given_up() &&
         has_its_programs(jobs) && !is_held_back(jobs.front());
}

bool Scheduler::advance(Lock& lock) {
  if (!can_advance()) return false;
  is_busy_ = true;
  SignalPtr blocker;
  try {
    blocker = launcher_.advance(lock);
  } catch (const std::exception& error) {
    // Its job can neither run nor fail, so all that waits for it must be told.
    waits_.give_up(internal_error("a launch", error.what()));
  }
  is_busy_ = false;
  if (blocker && blocker != blocker_) blocker->on_set([bell = bell_] { bell->ring(); });
  blocker_ = std::move(blocker);
  wake_sleepers();
  return !blocker_;
}

void Scheduler::wake_sleepers() {
  std::erase_if(sleepers_, [&](const auto& sleeper) {
    if (is_reached(sleeper.first)) sleeper.second->set();
    return sleeper.second->is_set();
  });
}

void Scheduler::wake_thread() {
  if (!can_advance()) return;
  if (!thread_.joinable()) thread_ = std::thread(&Scheduler::work, this);
  if (!blocker_ || blocker_->is_set()) bell_->ring();
}

void Scheduler::work() {
  pthread_setname_np(pthread_self(), "tpu launches");
  for (Lock lock(mutex_); !is_destroyed_;) {
    if (advance(lock)) continue;
    const Unlocked unlocked(lock);
    bell_->wait();
  }
}

void Scheduler::reconsider() {
  blocker_ = nullptr;
  wake_sleepers();
  wake_thread();
}

void Scheduler::pause(Lock& lock) {
  is_paused_ = is_exiting_ = true;
  while (is_busy_) sleep(lock, {});
}

}  // namespace systole::execute

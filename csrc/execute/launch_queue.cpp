#include "execute/launch_queue.h"

#include "observe/listener.h"
#include "trace/relay.h"

namespace systole::execute {
namespace {

// Plugins block at 32, where no signal could reach the wait.
constexpr size_t kMostLaunchesInFlight = 24;

Dims held_donors(const Tape& tape) {
  Dims held;
  for (const Tape::Output& output : tape.outputs()) {
    if (output.donor != Tape::kNoDonor && tape.inputs()[output.donor].use_count() > 1)
      held.push_back(output.donor);
  }
  return held;
}

}  // namespace

const pjrt::Event* LaunchQueue::Launch::unfinished() const {
  if (!done.ready()) return &done;
  return checks && checks->fetched() && !checks->fetched().ready() ? &checks->fetched() : nullptr;
}

pjrt::Buffer LaunchQueue::upload_scalars(const Tape& tape, const compile::ScalarPlan& plan) {
  if (plan.passed().empty()) return {};
  words_.clear();
  const auto pass = [&](const std::vector<int32_t>& all) {
    for (uint32_t word : plan.passed()) words_.push_back(all[word]);
  };
  tape.rendezvous() ? pass(words_with_codes(tape)) : pass(tape.words());
  words_type_.dims[0] = std::ssize(words_);
  return device_.executor.upload(device_.handle, words_type_, words_.data());
}

void LaunchQueue::launch(const Tape& tape, const compile::ProgramPtr& program, Cut cut,
                         bool donors_may_be_held) {
  const observe::Time called = observe::now();
  arguments_.clear();
  for (const ArrayPtr& input : tape.inputs()) arguments_.push_back(input->buffer.get());
  const pjrt::Buffer scalars = upload_scalars(tape, program->scalars);
  if (scalars) arguments_.push_back(scalars.get());
  results_.assign(tape.outputs().size() + (tape.has_checks() ? 1 : 0), nullptr);
  const Dims kept = donors_may_be_held ? held_donors(tape) : Dims();
  pjrt::Event done =
      device_.executor.launch(*program, tape, device_.handle, arguments_, results_, kept);
  if (tape.rendezvous()) tape.rendezvous()->launched(done);

  const int64_t bytes =
      program->footprint.outputs - program->footprint.aliased + tape.orphaned_upload_bytes();
  bytes_in_flight_ += bytes;
  const bool is_first_run = !program->has_run && !tape.rendezvous();
  Launch& started = in_flight_.emplace_back(Launch{++latest_, std::move(done), Checks::trace(tape),
                                                   bytes, program, tape.thread(), is_first_run});
  if (failures_.has_failed_input(tape)) last_tainted_ = latest_;
  if (is_first_run || tape.has_new_checks()) last_checked_ = latest_;

  const pjrt::Plugin& plugin = device_.executor.client.plugin();
  for (size_t i = 0; const Tape::Output& output : tape.outputs()) {
    Array& array = *tape.result(output);
    array.buffer = {plugin, results_[i++]};
    array.launch = latest_;
    if (output.donor == Tape::kNoDonor || contains(kept, output.donor)) continue;
    Array& donor = *tape.inputs()[output.donor];
    donor.was_donated = true;
    started.donated.push_back(std::move(donor.buffer));
  }
  if (tape.has_checks() && device_.executor.computes())
    started.checks->fetch({plugin, results_.back()});
  notify(&observe::Listener::launched,
         observe::Launched{device_.index, program->id, tape, cut, called, started.done,
                           device_.memory.allocated()});
}

void LaunchQueue::retire_finished() {
  for (; !in_flight_.empty() && in_flight_.front().unfinished() == nullptr;
       in_flight_.pop_front()) {
    const Launch& launch = in_flight_.front();
    try {
      launch.done.await();
      launch.program->has_run.store(true, std::memory_order_relaxed);
    } catch (const Error& error) {
      failures_.note_failed_launch(launch.id, latest_, error, launch.program->description,
                                   launch.thread);
      last_tainted_ = latest_;
    }
    if (launch.checks) {
      launch.checks->settle(failures_);
      if (launch.checks->spoiled_any()) last_tainted_ = latest_;
    }
    bytes_in_flight_ -= launch.bytes;
  }
}

void LaunchQueue::wait(Lock& lock, LaunchId id) {
  for (retire_finished(); is_in_flight(id); retire_finished()) {
    // The latest is the one most likely to finish last.
    const pjrt::Event* event = at(id).unfinished();
    if (event == nullptr) event = in_flight_.front().unfinished();
    if (event == nullptr) continue;
    if (given_up_) throw Error(*given_up_);
    const auto signal = std::make_shared<Signal>();
    event->on_ready([signal] { signal->set(); });
    std::erase_if(sleepers_, [](const std::weak_ptr<Signal>& old) { return old.expired(); });
    sleepers_.push_back(signal);
    signal->wait_without(lock);
  }
}

bool LaunchQueue::wait_for_room(Lock& lock) {
  if (given_up_) throw Error(*given_up_);
  retire_finished();
  if (in_flight_.size() >= kMostLaunchesInFlight) {
    // Waking once for many launches is cheaper than once for each.
    wait(lock, in_flight_[kMostLaunchesInFlight / 2].id);
    return true;
  }
  if (in_flight_.size() < 2 ||
      bytes_in_flight_ <= device_.executor.runs_on.tuning.most_bytes_in_flight)
    return false;
  wait(lock, oldest());
  return true;
}

bool LaunchQueue::wait_for_checks(Lock& lock) {
  retire_finished();
  if (!is_in_flight(std::max(last_checked_, last_tainted_))) return false;
  wait(lock, last_checked_);
  wait(lock, last_tainted_);
  return true;
}

void LaunchQueue::when_idle(std::function<void()> callback) const {
  // The last owner to let go calls back.
  const std::shared_ptr<void> token(nullptr,
                                    [callback = std::move(callback)](void*) { callback(); });
  for (const Launch& launch : in_flight_) launch.done.on_ready([token] {});
}

void LaunchQueue::give_up(const Error& error) {
  if (!given_up_) given_up_ = error;
  for (const std::weak_ptr<Signal>& sleeper : sleepers_) {
    if (const std::shared_ptr<Signal> signal = sleeper.lock()) signal->set();
  }
}

}  // namespace systole::execute

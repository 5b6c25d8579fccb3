#include "execute/launch_queue.h"

#include "observe/timeline.h"
#include "trace/relay.h"

namespace systole::execute {
namespace {

// Plugins block at 32.
constexpr int64_t kMostLaunchesRunning = 24;
// With those that only wait for their status, or for that of an earlier one.
constexpr size_t kMostLaunchesInFlight = 1024;
// So many launches, or so many bytes of results, may be running however little memory is free. On
// the host no more are: they would only push each other out of the caches.
constexpr int64_t kLaunchesAlwaysRunning = 2, kBytesAlwaysRunning = 32 << 20;

}  // namespace

SignalPtr LaunchQueue::Launch::unfinished() const {
  if (status && !status->fetched->is_set()) return status->fetched;
  if (!done->is_set()) return done;
  for (const auto& arrival : arrivals) {
    if (!arrival->done->is_set()) return arrival->done;
  }
  return nullptr;
}

void LaunchQueue::gather_arguments(const Tape& tape, Launch& launch) {
  for (const ArrayPtr& input : tape.inputs()) {
    inputs_.push_back(input->buffer);
    if (input->arrival) launch.arrivals.push_back(input->arrival);
    if (is_in_flight(input->launch) && std::ranges::count(launch.producers, input->launch) == 0)
      launch.producers.push_back(input->launch);
  }
  gather_words(tape, *launch.program);
}

pjrt::CompletionPtr LaunchQueue::send_scalars(Lock& lock, const Job& job) {
  gather_words(*job.tape, *job.program);
  if (words_.empty()) return pjrt::succeeded();
  const Unlocked unlocked(lock);
  return scalars_.holding(words_).done;
}

void LaunchQueue::gather_words(const Tape& tape, const compile::Program& program) {
  words_.clear();
  const auto pass = [&](const std::vector<int32_t>& all) {
    for (uint32_t word : program.scalars.passed()) words_.push_back(all[word]);
  };
  tape.rendezvous() ? pass(words_with_codes(tape)) : pass(tape.words());
}

void LaunchQueue::call_plugin(const Tape& tape, const Dims& kept, Launch& launch) {
  const Executor& executor = device_.executor;
  if (!words_.empty()) {
    auto [buffer, done] = scalars_.holding(words_);
    inputs_.push_back(std::move(buffer));
    if (!done->is_set() || done->error)
      launch.arrivals.push_back(std::make_shared<Arrival>(std::move(done), launch.thread));
  }
  arguments_.clear();
  for (const pjrt::BufferPtr& input : inputs_) arguments_.push_back(input->get());
  results_.assign(tape.outputs().size() + (tape.has_checks() ? 1 : 0), nullptr);
  pjrt::Event done =
      executor.launch(*launch.program, tape, device_.handle, arguments_, results_, kept);
  outputs_.clear();
  for (PJRT_Buffer* result : results_)
    outputs_.push_back(std::make_shared<pjrt::Buffer>(executor.client.plugin(), result));
  if (tape.has_checks() && executor.computes())
    launch.status = std::make_unique<Status>(std::move(outputs_.back()), tape);
  launch.done = std::move(done).follow();
}

void LaunchQueue::launch(Lock& lock, const Job& job, const Dims& kept) {
  // Reading the clock is a noticeable part of a tiny launch.
  const observe::Time called = observe::timeline::is_on() ? observe::now() : observe::Time();
  const Tape& tape = *job.tape;
  const pjrt::Footprint& footprint = job.program->footprint;
  Launch launch{job.id, job.program, tape.thread(), !job.program->has_run && !tape.rendezvous(),
                footprint.outputs - footprint.aliased + job.upload_bytes};
  gather_arguments(tape, launch);
  const auto for_each_donor = [&](const auto& visit) {
    for (const Tape::Output& output : tape.outputs()) {
      if (output.donor != Tape::kNoDonor && !contains(kept, output.donor))
        visit(*tape.inputs()[output.donor]);
    }
  };
  // Before the lock is released, so that no savepoint goes back to one of them.
  for_each_donor([](Array& donor) { donor.was_donated = true; });
  try {
    const Unlocked unlocked(lock);
    call_plugin(tape, kept, launch);
  } catch (...) {
    inputs_.clear();
    for_each_donor([](Array& donor) { donor.was_donated = false; });
    throw;
  }
  inputs_.clear();
  for_each_donor([&](Array& donor) { launch.donated.push_back(std::move(donor.buffer)); });

  launch.id = ++latest_;
  launch.checks = Checks::trace(tape);
  if (failures_.has_failed_input(tape)) last_tainted_ = latest_;
  if (launch.is_first_run || tape.has_new_checks()) last_checked_ = latest_;
  for (size_t i = 0; const Tape::Output& output : tape.outputs()) {
    Array& array = *tape.result(output);
    array.buffer = std::move(outputs_[i++]);
    array.launch = latest_;
  }
  device_.memory.note_launch(job.tensor_bytes, footprint.scratch);
  if (tape.rendezvous()) tape.rendezvous()->launched(count_collectives(tape), launch.done);
  notify(&observe::Listener::launched,
         observe::Launched{device_.index, job.program->id, tape, job.cut, called, launch.done,
                           device_.memory.allocated()});
  // The CPU plugin runs a tiny program inside the call.
  if (in_flight_.empty() && !launch.unfinished()) {
    last_done_ = latest_;
    return retire(launch);
  }
  running_bytes_ += launch.bytes;
  in_flight_.push_back(std::move(launch));
  update_ledger();
}

void LaunchQueue::retire_finished() {
  const LaunchId before = last_done_;
  while (last_done_ < latest_ && running(0).done->is_set())
    running_bytes_ -= at(++last_done_).bytes;
  for (; is_in_flight(last_done_) && !in_flight_.front().unfinished(); in_flight_.pop_front())
    retire(in_flight_.front());
  if (last_done_ != before) update_ledger();
}

void LaunchQueue::retire(const Launch& launch) {
  ErrorStatePtr errors;
  for (const auto& arrival : launch.arrivals)
    errors = errors ? errors : failures_.errors_of(*arrival);
  for (LaunchId producer : launch.producers)
    errors = errors ? errors : failures_.errors_of(producer);
  if (errors) {
    failures_.note_failed_launch(launch.id, errors);
  } else if (launch.done->error) {
    failures_.note_failed_launch(launch.id, latest_,
                                 device_.memory.with_figures(*launch.done->error),
                                 launch.program->description, launch.thread);
    errors = failures_.errors_of(launch.id);
  } else {
    launch.program->has_run.store(true, std::memory_order_relaxed);
  }
  if (launch.checks) launch.checks->settle(launch.status.get(), errors, failures_);
  if (errors || (launch.checks && launch.checks->spoiled_any())) last_tainted_ = latest_;
}

void LaunchQueue::update_ledger() {
  int64_t scratch = 0;
  for (int64_t i = 0; i < running_count(); ++i)
    scratch = std::max(scratch, running(i).program->footprint.scratch);
  device_.memory.set_in_flight(running_bytes_, scratch);
}

LaunchId LaunchQueue::last_up_to(JobId job) const {
  const auto after = std::ranges::upper_bound(in_flight_, job, {}, &Launch::job);
  return after == in_flight_.begin() ? LaunchId() : std::prev(after)->id;
}

LaunchId LaunchQueue::last_in_doubt() const {
  const LaunchId last = std::max(last_checked_, last_tainted_);
  return is_in_flight(last) ? last : LaunchId();
}

SignalPtr LaunchQueue::in_the_way_of(const Job& job) const {
  if (in_flight_.size() >= kMostLaunchesInFlight) {
    if (SignalPtr status = unfinished(oldest())) return status;
  }
  if (running_count() >= kMostLaunchesRunning) {
    // Waking once for several launches is cheaper than once for each. They may end in any order.
    const pjrt::CompletionPtr& later = running(kMostLaunchesRunning / 4).done;
    return later->is_set() ? running(0).done : later;
  }
  if (running_count() < kLaunchesAlwaysRunning || running_bytes_ <= kBytesAlwaysRunning)
    return nullptr;
  if (device_.executor.is_on_host) return running(0).done;
  // A part stays free for uploads. Without the plugin's count, a half does, since the values that
  // pass between the parts of a tape are no tensors, and so are not in the ledger.
  const std::optional<pjrt::MemoryStats> stats = device_.memory.stats();
  const int64_t room = stats ? stats->limit - stats->limit / 16 - stats->in_use
                             : job.spare_bytes / 2 - running_bytes_;
  const pjrt::Footprint& footprint = job.program->footprint;
  const bool fits = footprint.outputs - footprint.aliased + footprint.scratch <= room;
  return fits ? nullptr : running(0).done;
}

SignalPtr LaunchQueue::unfinished(LaunchId id) const {
  // The latest is the one most likely to finish last.
  for (; is_in_flight(id); --id.value) {
    if (SignalPtr signal = at(id).unfinished()) return signal;
  }
  return nullptr;
}

void LaunchQueue::wait(Lock& lock, LaunchId id) {
  for (retire_finished(); is_in_flight(id); retire_finished()) {
    if (const SignalPtr signal = unfinished(id)) waits_.wait(lock, *signal);
  }
}

void LaunchQueue::hold_until_idle(const std::shared_ptr<void>& token) const {
  for (const Launch& launch : in_flight_) launch.done->on_set([token] {});
}

}  // namespace systole::execute

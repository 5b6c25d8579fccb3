#include "execute/scheduler.h"

#include "execute/transfers.h"
#include "trace/relay.h"

namespace systole::execute {

using observe::Listener;
using Stage = Job::Stage;

bool SavedArrays::are_overwritten_by(const Tape& tape) const {
  const std::vector<bool> overwritten = tape.overwritten_inputs();
  for (size_t i = 0; i < overwritten.size(); ++i) {
    if (overwritten[i] && has(*tape.inputs()[i])) return true;
  }
  return false;
}

std::unique_ptr<Tape> Scheduler::blank_tape() {
  return spare_ ? std::move(spare_) : std::make_unique<Tape>();
}

void Scheduler::add(std::unique_ptr<Tape> tape, Cut cut,
                    std::vector<dynamic::Repadding> repaddings) {
  const Stage stage = repaddings.empty() ? Stage::unsealed : Stage::repadding;
  jobs_.push_back({std::move(tape), cut, stage, std::move(repaddings)});
}

void Scheduler::stop_keeping(const SavedArrays& saved) {
  std::erase(saved_, &saved);
  for (Job& job : jobs_) {
    if (job.counts_on == &saved) job = {std::move(job.tape), job.cut};
  }
}

// An interrupted wait loses nothing: the jobs stay for the next call.
void Scheduler::launch_all(Lock& lock, Cut cut) {
  while (!jobs_.empty()) {
    const bool may_stop = (cut == Cut::op || cut == Cut::full) && !launches_.has_given_up();
    if (may_stop && is_held_back(jobs_.front())) return;
    if (!launches_.wait_for_room(lock)) advance_oldest(lock);
  }
}

bool Scheduler::is_held_back(const Job& job) const {
  return std::ranges::any_of(saved_, [&](const SavedArrays* saved) {
    return saved->phase == SavedArrays::Phase::optimizer &&
           (job.counts_on == saved || saved->are_overwritten_by(*job.tape));
  });
}

// Takes it through its stages, until it is gone or the lock has been released.
void Scheduler::advance_oldest(Lock& lock) {
  Job& job = jobs_.front();
  const Tape& tape = *job.tape;
  if (job.stage == Stage::repadding) return repad_oldest(lock);
  if (job.stage == Stage::unsealed && !seal_oldest(lock)) return;
  if (!tape.has_work()) return remove_oldest();
  for (const ArrayPtr& input : tape.inputs()) {
    failures_.apply_failed_launch(*input);
    // The other ranks count on a collective, and learn from it that the value has failed.
    if (!input->buffer && input->errors && tape.rendezvous()) replace_failed_inputs(tape);
    if (!input->buffer)
      return abandon_oldest({ErrorKind::runtime, "the device has been shut down"}, input->errors);
  }
  try {
    if (!make_ready(lock, job)) return;
  } catch (const Error& error) {
    return abandon_oldest(error);
  }
  launch_oldest(lock);
}

void Scheduler::repad_oldest(Lock& lock) {
  Job& job = jobs_.front();
  LaunchId latest;
  for (const dynamic::Repadding& next : job.repaddings)
    latest = std::max(latest, next.array->launch);
  if (launches_.is_in_flight(latest)) return launches_.wait(lock, latest);
  for (; !job.repaddings.empty(); job.repaddings.pop_back()) {
    const auto& [array, layout] = job.repaddings.back();
    try {
      failures_.apply_failed_launch(*array);
      if (array->buffer && device_.executor.has_elements(*array))
        array->buffer = repadded(device_, *array, layout);
    } catch (const Error& error) {
      array->buffer = {};
      array->errors = failed_with(failures_.add(error, job.tape->thread()));
    }
    array->held = layout;
  }
  job.stage = Stage::unsealed;
}

// Returns false if it had to wait first. Saved gradients may be donated once all the checks before
// them have passed.
bool Scheduler::seal_oldest(Lock& lock) {
  Tape& tape = *jobs_.front().tape;
  const auto gradients = std::ranges::find_if(saved_, [&](const SavedArrays* saved) {
    return saved->phase == SavedArrays::Phase::backward && !tape.has_new_checks() &&
           saved->are_overwritten_by(tape);
  });
  Tape::Leaving leaving;
  if (gradients != saved_.end()) {
    if (launches_.wait_for_checks(lock)) return false;
    if (failures_.pending((*gradients)->thread).empty() && !failures_.has_failed_input(tape))
      leaving = [&](const Array& array) { return (*gradients)->has(array) ? 1 : 0; };
  }
  tape.seal(leaving);
  jobs_.front().stage = Stage::sealed;
  return true;
}

bool Scheduler::make_ready(Lock& lock, Job& job) {
  if (job.stage == Stage::sealed) {
    job.program = programs_.find(*job.tape);
    if (!job.program) {
      announce(lock, job);
      return false;
    }
  } else if (job.stage == Stage::announced) {
    job.program = programs_.create(*job.tape, job.new_program, job.users_line,
                                   std::bind_front(&Executor::compile, &device_.executor));
  }
  job.stage = Stage::compiling;
  if (!job.program->compiled.is_set()) {
    const compile::ProgramPtr program = job.program;
    program->compiled.wait_without(lock);
    return false;
  }
  const compile::Program& program = *job.program;
  if (program.error) throw Error(*program.error);
  if (program.footprint.scratch > std::max<int64_t>(device_.memory.available(), 0))
    device_.memory.refuse(static_cast<double>(program.footprint.scratch));
  return true;
}

void Scheduler::announce(Lock& lock, Job& job) {
  observe::Miss miss = programs_.describe_miss(*job.tape, job.cut);
  const Tape* const tape = job.tape.get();
  job.new_program = miss.program;
  lock.unlock();
  notify(&Listener::missed, miss);
  lock.lock();
  // Another thread may have taken the job further meanwhile, and its tape may be in use again.
  for (Job& same : jobs_) {
    if (same.tape.get() != tape || same.stage != Stage::sealed || same.new_program < miss.program)
      continue;
    same.stage = Stage::announced;
    same.users_line = miss.users_line;
  }
}

// It may instead wait for what has to come first.
void Scheduler::launch_oldest(Lock& lock) {
  const Job& job = jobs_.front();
  const Tape& tape = *job.tape;
  // If a first run fails, the plugin fails every result of each launch that waits for it, and not
  // just those that depend on it.
  for (const ArrayPtr& input : tape.inputs()) {
    if (launches_.is_first_run_in_flight(input->launch)) return launches_.wait(lock, input->launch);
  }
  const RendezvousPtr rendezvous = tape.rendezvous();
  if (rendezvous && !knows_inherited_failures(tape))
    return launches_.wait(lock, launches_.oldest());
  try {
    if (rendezvous) rendezvous->announce(tape.fingerprint());
    if (!rendezvous || rendezvous->agreed.is_set()) {
      if (rendezvous && rendezvous->error) throw Error(*rendezvous->error);
      launches_.launch(tape, job.program, job.cut, rendezvous || job.counts_on != nullptr);
      return remove_oldest();
    }
  } catch (const Error& error) {
    return abandon_oldest(error);
  }
  rendezvous->agreed.wait_without(lock);
}

void Scheduler::split(size_t position, const std::optional<Error>& cause) {
  Job& whole = jobs_[position];
  if (cause)
    notify(&Listener::split, whole.program ? whole.program->id : whole.new_program, cause->what());
  const int64_t size = std::ssize(whole.tape->nodes());
  auto halves = whole.tape->divide(std::array{range(size / 2), range(size / 2, size)});
  whole = {std::move(halves[1]), whole.cut};
  jobs_.insert(jobs_.begin() + static_cast<ptrdiff_t>(position), {std::move(halves[0]), whole.cut});
}

// Halves a tape that cannot run until the op at fault stands alone, so that only what depends on
// that op fails. A program that was merely too large then runs in parts.
void Scheduler::abandon_oldest(const Error& error, const ErrorStatePtr& inherited) {
  const Tape& tape = *jobs_.front().tape;
  const Node& node = tape.nodes()[0];
  if (tape.rendezvous()) {
    const bool has_cause = inherited && !inherited->failures.empty();
    tape.rendezvous()->abandon(has_cause ? inherited->failures[0]->error : error);
  } else if (tape.nodes().size() > 1) {
    return split(0, inherited ? std::nullopt : std::optional(error));
  } else if (inherited && node.view.is_written && replace_failed_inputs(tape)) {
    return;
  }
  const Error named(error.kind(), concat(error.what(), " (in ", node.op->name, " on tpu)"));
  const ErrorStatePtr errors =
      inherited ? inherited : failed_with(failures_.add(named, node.thread));
  for (const Tape::Output& output : tape.outputs()) tape.result(output)->errors = errors;
  remove_oldest();
}

// Gives zeros to the inputs that failed before they had a buffer. A write to a part of an array can
// then run, and spoils only that part. Returns whether there was room.
bool Scheduler::replace_failed_inputs(const Tape& tape) {
  try {
    for (const ArrayPtr& input : tape.inputs()) {
      if (input->buffer) continue;
      const std::vector<std::byte> zeros(input->stored().bytes());
      input->buffer = device_.executor.upload(device_.handle, input->stored(), zeros.data());
      input->launch = {};
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Scheduler::remove_oldest() {
  spare_ = std::move(jobs_.front().tape);
  spare_->clear();
  jobs_.pop_front();
}

}  // namespace systole::execute

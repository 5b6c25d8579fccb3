#include "execute/launcher.h"

#include <ranges>

#include "trace/relay.h"

namespace systole::execute {
namespace {

bool is_committed(const Job& job) { return job.step && job.step->committed_at; }

// Whether the tape writes to a tensor whose old value nothing else keeps.
bool updates_in_place(const Tape& tape) {
  return std::ranges::any_of(tape.outputs(), [&](const Tape::Output& output) {
    const int old = tape.overwritten_by(output);
    return old != Tape::kNoDonor && tape.inputs()[old].use_count() == 1;
  });
}

}  // namespace

void Launcher::create_program(Job& job, ProgramId id, const std::string& users_line) {
  // The rounds of a loop show at once which of their numbers change.
  std::vector<const Tape*> alike;
  for (const Job& later : queue_.jobs() | std::views::reverse) {
    if (later.is_announced || &later == &job) break;
    if (later.tape && KeyEqual()(later.tape->key().view(), job.tape->key().view()))
      alike.push_back(later.tape.get());
  }
  job.program =
      device_.programs.create(*job.tape, alike, id, users_line, [&](compile::ProgramPtr program) {
        device_.executor.compile({std::move(program), job.tape->outline()});
      });
}

std::optional<Error> Launcher::obstacle_to(const Job& job) const {
  const compile::Program& program = *job.program;
  if (program.error) return program.error;
  if (program.footprint.scratch <= std::max<int64_t>(job.spare_bytes, 0)) return std::nullopt;
  return device_.memory.lack_of_scratch(program.footprint.scratch, job.tensor_bytes);
}

SignalPtr Launcher::advance(Lock& lock) {
  Job& job = oldest();
  launches_.retire_finished();
  if (launches_.is_in_flight(job.waits_for)) return launches_.unfinished(job.waits_for);
  try {
    if (job.tape) return advance_tape(lock, job);
    job.task.run(lock);
    remove_oldest();
  } catch (const Error& error) {
    handle_refusal(lock, job, error);
  } catch (const std::bad_alloc&) {
    handle_refusal(lock, job, {ErrorKind::runtime, "the host is out of memory"});
  }
  return nullptr;
}

bool Launcher::wait_for(Job& job, LaunchId launch) {
  job.waits_for = launch;
  return !launches_.is_in_flight(launch);
}

SignalPtr Launcher::advance_tape(Lock& lock, Job& job) {
  if (is_committed(job) && !job.scalars_sent) job.scalars_sent = launches_.send_scalars(lock, job);
  if (!pass_gate(job) || !check_inputs(lock, job)) return nullptr;
  if (!job.program->compiled.is_set()) return {job.program, &job.program->compiled};
  if (const std::optional<Error> obstacle = obstacle_to(job)) {
    abandon_oldest(lock, *obstacle, /*may_split=*/true);
    return nullptr;
  }
  if (job.scalars_sent) {
    // If that copy failed after the launch, it would take the weights with it.
    if (!job.scalars_sent->is_set()) return job.scalars_sent;
    if (job.scalars_sent->error) throw Error(*std::exchange(job.scalars_sent, nullptr)->error);
  }
  if (SignalPtr in_the_way = launches_.in_the_way_of(job)) return in_the_way;
  Dims kept;
  if (!choose_kept_donors(job, kept)) return nullptr;
  if (const RendezvousPtr& rendezvous = job.tape->rendezvous()) {
    if (!knows_inherited_failures(*job.tape)) return launches_.unfinished(launches_.oldest());
    if (SignalPtr compile = announce(*rendezvous)) return compile;
    if (!rendezvous->agreed.is_set()) return {rendezvous, &rendezvous->agreed};
    if (rendezvous->error) throw Error(*rendezvous->error);
  }
  launches_.launch(lock, job, kept);
  remove_oldest();
  return nullptr;
}

// The ranks meet once for all the programs of a cut, so each must first be known to run.
SignalPtr Launcher::announce(Rendezvous& rendezvous) {
  if (rendezvous.is_announced) return nullptr;
  CacheKey fingerprints;
  for (const Job& job : queue_.jobs()) {
    if (!job.tape || job.tape->rendezvous().get() != &rendezvous) continue;
    if (!job.program->compiled.is_set()) return {job.program, &job.program->compiled};
    if (const std::optional<Error> obstacle = obstacle_to(job)) throw Error(*obstacle);
    fingerprints.add(job.tape->fingerprint());
  }
  rendezvous.is_announced = true;
  rendezvous.announce(KeyHash()(fingerprints.view()));
  return nullptr;
}

// A launch takes the weights with it if one before it fails. So an optimizer's step starts only
// once those have ended, and is skipped if it would read what has failed.
bool Launcher::pass_gate(Job& job) {
  if (!is_committed(job)) return true;
  Step& step = *job.step;
  if (!step.has_passed_gate) {
    if (!wait_for(job, launches_.latest())) return false;
    step.has_passed_gate = true;
    for (const Job& part : queue_.jobs()) {
      if (part.id > step.committed_at || step.failure) break;
      if (!part.tape || (part.step != job.step && part.tape->thread() != step.thread)) continue;
      for (const ArrayPtr& input : part.tape->inputs()) {
        if (failures_.has_failed(*input)) step.failure = failed_with(input->errors->failures[0]);
      }
    }
  }
  if (!step.failure) return true;
  skip_oldest();
  return false;
}

bool Launcher::check_inputs(Lock& lock, Job& job) {
  for (const ArrayPtr& input : job.tape->inputs()) {
    // If a first run fails, so does every result of each launch that waits for it, and not just
    // those that depend on it.
    if (launches_.is_first_run_in_flight(input->launch)) return wait_for(job, input->launch);
    failures_.apply_to(*input);
    if (input->buffer) continue;
    // The other ranks count on a collective, and learn from it that the value has failed.
    if (!input->errors || !job.tape->rendezvous() || !replace_failed_inputs(lock, *job.tape)) {
      abandon_oldest(lock, {ErrorKind::runtime, "an operand was never computed"},
                     /*may_split=*/!is_committed(job), ErrorStatePtr(input->errors));
    }
    return false;
  }
  return true;
}

// Those that something still needs. Saved gradients are given up once all the checks before them
// have passed.
bool Launcher::choose_kept_donors(Job& job, Dims& kept) {
  const Tape& tape = *job.tape;
  std::vector<const Step*> giving_up;
  for (const StepPtr& step : queue_.open_steps()) {
    if (step->phase != Step::Phase::backward || !step->has_saved_donor_of(tape)) continue;
    if (!wait_for(job, launches_.last_in_doubt())) return false;
    if (!tape.has_new_checks() && failures_.pending(step->thread).empty() &&
        !failures_.has_failed_input(tape))
      giving_up.push_back(step.get());
  }
  for (const Tape::Output& output : tape.outputs()) {
    if (output.donor == Tape::kNoDonor) continue;
    const ArrayPtr& donor = tape.inputs()[output.donor];
    const auto has_saved = [&](const Step* step) { return step->has_saved(*donor); };
    if (donor.use_count() > 1 + std::ranges::count_if(giving_up, has_saved) ||
        donor->buffer.use_count() > 1)
      kept.push_back(output.donor);
  }
  return true;
}

void Launcher::handle_refusal(Lock& lock, Job& job, const Error& error) {
  // The launches in flight free memory as they end.
  if (error.kind() == ErrorKind::out_of_memory && !std::exchange(job.has_drained, true)) {
    job.waits_for = launches_.latest();
  } else if (job.tape) {
    abandon_oldest(lock, device_.memory.with_figures(error), is_worth_splitting(job, error));
  } else {
    if (job.task.fail) job.task.fail(device_.memory.with_figures(error));
    remove_oldest();
  }
}

// Each half takes a compile, and the halves have more results than the whole.
bool Launcher::is_worth_splitting(const Job& job, const Error& error) const {
  // A tensor must not lose its value to the failure of an op beside it.
  if (!is_committed(job) && updates_in_place(*job.tape)) return true;
  // A program that has never run may have an op that the plugin refuses.
  if (error.kind() != ErrorKind::out_of_memory) return !job.program->has_run;
  const pjrt::Footprint& footprint = job.program->footprint;
  const int64_t results = footprint.outputs - footprint.aliased;
  const std::optional<pjrt::MemoryStats> stats = device_.memory.stats();
  if (!stats) return footprint.scratch > results;
  const int64_t room = stats->limit - stats->in_use;
  return results <= room && results + footprint.scratch > room;
}

void Launcher::split(JobQueue::Jobs::iterator job, const std::optional<Error>& cause) {
  if (cause) notify(&observe::Listener::split, job->program->id, cause->what());
  const std::string users_line = job->program->users_line;
  auto halves = job->tape->halve();
  Job& first = *queue_.jobs().insert(job, Job{.id = job->id,
                                              .tape = std::move(halves[0]),
                                              .cut = job->cut,
                                              .tensor_bytes = job->tensor_bytes,
                                              .spare_bytes = job->spare_bytes,
                                              .step = job->step,
                                              .is_announced = true});
  job->tape = std::move(halves[1]);
  job->has_drained = false;
  job->scalars_sent = nullptr;
  for (Job* half : {&first, &*job}) {
    if (half->step) half->step->follow_writes(*half->tape);
    const bool has_work = half->tape->has_work();
    half->program = has_work ? device_.programs.find(*half->tape) : nullptr;
    if (has_work && !half->program) create_program(*half, device_.programs.new_id(), users_line);
  }
  if (!first.program) queue_.remove(std::prev(job));
  if (!job->program) queue_.remove(job);
}

// Halves a tape that cannot run until the op at fault stands alone, so that only what depends on
// that op fails. A program that was merely too large then runs in parts.
void Launcher::abandon_oldest(Lock& lock, const Error& error, bool may_split,
                              const ErrorStatePtr& inherited) {
  const Job& job = oldest();
  const Tape& tape = *job.tape;
  const Node& node = tape.nodes()[0];
  const bool is_alone = tape.nodes().size() == 1;
  if (tape.rendezvous()) {
    const bool has_cause = inherited && !inherited->failures.empty();
    tape.rendezvous()->abandon(has_cause ? inherited->failures[0]->error : error);
  } else if (may_split && !is_alone) {
    return split(queue_.jobs().begin(), inherited ? std::nullopt : std::optional(error));
  } else if (may_split && inherited && node.view.is_written && replace_failed_inputs(lock, tape)) {
    return;
  }
  const std::string place = is_alone || tape.rendezvous()
                                ? concat("in ", node.op->name, " on tpu")
                                : concat("on tpu, in ", job.program->description);
  const ErrorStatePtr errors =
      inherited ? inherited
                : failed_with(failures_.add({error.kind(), concat(error.what(), " (", place, ")")},
                                            tape.rendezvous() ? node.thread : tape.thread()));
  if (job.program->compiled.is_set() && job.program->error) device_.programs.forget_failures();
  if (is_committed(job)) {
    job.step->failure = errors;
    return skip_oldest();
  }
  for (const Tape::Output& output : tape.outputs()) tape.result(output)->errors = errors;
  remove_oldest();
}

// For a step that has failed: its tensors keep their old values, and its other results fail.
void Launcher::skip_oldest() {
  const Job& job = oldest();
  const Tape& tape = *job.tape;
  for (const Tape::Output& output : tape.outputs()) {
    Array& result = *tape.result(output);
    const int old = tape.overwritten_by(output);
    if (old == Tape::kNoDonor || result.step != job.step->id ||
        *tape.input_types()[old] != tape.type_of(output)) {
      result.errors = job.step->failure;
      continue;
    }
    const Array& input = *tape.inputs()[old];
    std::tie(result.buffer, result.errors, result.launch, result.arrival) =
        std::tie(input.buffer, input.errors, input.launch, input.arrival);
  }
  remove_oldest();
}

// Gives zeros to the inputs that failed before they had a buffer. A write to a part of an array can
// then run, and spoils only that part. Returns whether there was room.
bool Launcher::replace_failed_inputs(Lock& lock, const Tape& tape) {
  try {
    for (size_t i = 0; const ArrayPtr& input : tape.inputs()) {
      const Type& type = *tape.input_types()[i++];
      if (input->buffer) continue;
      pjrt::BufferPtr zeros = [&] {
        const Unlocked unlocked(lock);
        const std::vector<std::byte> bytes(type.bytes());
        return device_.executor.upload(device_.handle, type, bytes.data(), nullptr).buffer;
      }();
      input->buffer = std::move(zeros);
      input->launch = {};
      input->arrival = nullptr;
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace systole::execute

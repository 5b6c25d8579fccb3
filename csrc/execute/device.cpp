#include "execute/device.h"

#include <algorithm>

#include "execute/host_copies.h"
#include "observe/timeline.h"
#include "preflight/rehearsal.h"
#include "trace/relay.h"

namespace systole::graph {
namespace {

// The host may run this far ahead. Plugins block at 32, where no signal could reach the wait.
constexpr size_t kMostLaunchesInFlight = 24;

int64_t capacity_of(const pjrt::Client& client, PJRT_Device* device) {
  if (const Rehearsal* rehearsal = Rehearsal::current()) return rehearsal->setup.capacity;
  const std::optional<pjrt::MemoryStats> stats = client.memory_stats(device);
  return stats ? stats->limit : host_memory_bytes();
}

// The CPU plugin's results take the host's memory, and it is slow enough for fewer to keep it busy.
int64_t most_bytes_in_flight(const pjrt::Client& client) {
  return (client.platform() == "cpu" ? 32 : 128) << 20;
}

// Marks an array as made, where only shapes matter.
pjrt::Buffer token(const pjrt::Client& client, PJRT_Device* device) {
  return client.upload(device, {u8, {}}, "");
}

void wait_unlocked(std::unique_lock<std::mutex>& lock, Signal& signal) {
  lock.unlock();
  signal.wait();
  lock.lock();
}

// Equal on chips that are about to run the same program.
uint64_t fingerprint(const Tape& tape) {
  // The key ends with a number that only this process knows.
  return WordsHash()(std::span(tape.key()).first(tape.key().size() - 1));
}

// Gives zeros to the inputs that failed before they had a buffer. A write to a part of an array can
// then run, and spoils only that part. Returns whether there was room.
bool give_buffers(const Tape& tape, const pjrt::Client& client, PJRT_Device* device) {
  try {
    for (const ArrayPtr& input : tape.inputs()) {
      if (input->buffer) continue;
      const std::vector<std::byte> zeros(input->stored().bytes());
      input->buffer = client.upload(device, input->stored(), zeros.data());
      input->launch = 0;
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

ThreadId thread_of(const Tape& tape) {
  const ThreadId first = tape.nodes()[0].thread;
  const auto is_first = [&](const Node& node) { return node.thread == first; };
  return std::ranges::all_of(tape.nodes(), is_first) ? first : kAnyThread;
}

}  // namespace

Device::Device(int index, PJRT_Device* handle, const pjrt::Client& client, ProgramCache& programs)
    : index_(index),
      client_(client),
      handle_(handle),
      programs_(programs),
      memory_(capacity_of(client, handle_)) {}

std::string Device::kind() const {
  return Rehearsal::current() != nullptr ? Rehearsal::current()->setup.kind : client_.kind(handle_);
}

Slot Device::Recorder::record(const Op& op, hlo::FragmentPtr fragment,
                              std::span<const Slot> operands, std::span<const int32_t> words,
                              hlo::Precision precision, int64_t weight) {
  if (Rehearsal* rehearsal = Rehearsal::current()) {
    rehearsal->note_call(op, fragment, words, precision, &tape_ != device_.open_.get(),
                         device_.memory_.allocated());
  }
  if (&tape_ != device_.open_.get())
    return tape_.record(op, std::move(fragment), operands, words, precision);
  if (device_.recently_uploaded_bytes_.load(std::memory_order_relaxed) >
      CutPolicy::kFullBytes / 16) {
    device_.recently_uploaded_bytes_ = 0;
    device_.policy_.set_held_bytes(tape().orphaned_upload_bytes());
  }
  // A cut among an optimizer's ops would keep each tensor's from fusing, so they count for little.
  const bool counts = current_list_call() == 0 || tape().nodes().size() % 8 == 0;
  if (counts && device_.policy_.observe(op.hash, weight))
    device_.full_.store(true, std::memory_order_relaxed);
  timeline::note_node(tape());
  return tape().record(op, std::move(fragment), operands, words, precision);
}

ArrayPtr Device::upload(hlo::TypePtr type, const void* data) {
  auto array = std::make_shared<Array>(std::move(type));
  const timeline::Span span(timeline::Work::upload, index_, array->type->bytes());
  array->buffer = Rehearsal::skips(*array->type) ? token(client_, handle_)
                                                 : client_.upload(handle_, *array->type, data);
  if (Rehearsal* rehearsal = Rehearsal::current())
    rehearsal->note_upload(array, memory_.allocated());
  span.done_with(array->buffer);
  metrics().bytes_to_device += array->type->bytes();
  recently_uploaded_bytes_ += array->type->bytes();
  return array;
}

void Device::raise_if_failed(const ArrayPtr& array) {
  Lock lock(mutex_);
  wait_for_array(lock, *array);
}

void Device::download(const ArrayPtr& array, void* destination, const Window& needed) {
  Lock lock(mutex_);
  const bool cut = wait_for_array(lock, *array, needed);
  lock.unlock();
  const timeline::Span span(timeline::Work::download, index_, array->type->bytes());
  // The value is there, so this is short. It must not be interrupted: it writes to the caller.
  if (Rehearsal::current() == nullptr || !Rehearsal::current()->read(*array, destination)) {
    lock.lock();
    Download download(*array, destination);
    lock.unlock();
    download.finish();
  }
  span.done();
  metrics().bytes_from_device += array->type->bytes();
  if (cut) observer().after_cut(describe(Cut::read));
}

ArrayPtr Device::copy_to(const ArrayPtr& array, Device& other) {
  Lock lock(mutex_);
  wait_for_array(lock, *array);
  auto copy = std::make_shared<Array>(array->type);
  copy->layout = copy->held = array->held;
  const timeline::Span span(timeline::Work::copy, other.index_, array->type->bytes());
  if (other.handle_ == handle_) {
    // PJRT has no copy within a chip.
    copy->buffer = moved(*array, array->held, client_, handle_);
  } else {
    copy->buffer = array->buffer.copy_to(other.handle_);
  }
  span.done_with(copy->buffer);
  other.recently_uploaded_bytes_ += array->type->bytes();
  return copy;
}

bool Device::wait_for_array(Lock& lock, Array& array, const Window& needed) {
  const bool pending = !array.buffer && !array.verdict, cuts = pending && !open_->empty();
  if (pending) flush(lock, Cut::read);
  wait(lock, array.launch);
  if (failures_.has_failed(array)) {
    const Failures failures = array.verdict->failures_in(needed);
    if (std::ranges::any_of(failures, [](const FailurePtr& one) { return !one->reported; }))
      recover(lock);
    raise_failures(failures);
  }
  require(static_cast<bool>(array.buffer), "the tpu device has been shut down");
  return cuts;
}

uint64_t Device::flush(Cut cut) {
  Lock lock(mutex_);
  flush(lock, cut);
  return launch_count_;
}

ArrayPtr Device::run_alone(const Op& op, hlo::FragmentPtr fragment, const ArrayPtr& input,
                           std::span<const int32_t> words, MeetingPtr meeting) {
  Lock lock(mutex_);
  seal(Cut::collective);
  const Slot operand = open_->use(input);
  ArrayPtr result = open_->array(
      open_->record(op, std::move(fragment), {&operand, 1}, words, hlo::Precision::highest));
  open_->set_meeting(std::move(meeting));
  flush(lock, Cut::collective);
  return result;
}

void Device::seal(Cut cut) {
  require(captured_tape() == nullptr, "the host needs a value of the graph");
  open_->drop_unused_inputs();
  if (open_->empty()) return;
  metrics().cuts[static_cast<size_t>(cut)].fetch_add(1, std::memory_order_relaxed);
  policy_ = {};
  full_.store(false, std::memory_order_relaxed);
  recently_uploaded_bytes_.store(0, std::memory_order_relaxed);
  const int64_t options_id = programs_.options_id();
  auto [division, replacements, moves, bug] = bounder_.arrange(*open_, cut, memory_.available());
  const size_t first = sealed_.size();
  if (replacements.empty() && (!division || division->changes_nothing())) {
    sealed_.push_back({std::exchange(open_, spare_ ? std::move(spare_) : std::make_unique<Tape>()),
                       cut, options_id});
  } else {
    std::vector<std::unique_ptr<Tape>> parts = open_->divide(division->parts, replacements);
    if (division->unfinished) {
      open_ = std::move(parts.back());
      parts.pop_back();
      for (const Node& node : open_->nodes()) policy_.observe(node.op->hash, 1);
    }
    for (std::unique_ptr<Tape>& part : parts) sealed_.push_back({std::move(part), cut, options_id});
  }
  if (first < sealed_.size()) sealed_[first].moves = std::move(moves);
  // Only now, so that the tape still runs at the next cut.
  if (bug) throw Error(*bug);
}

void Device::flush(Lock& lock, Cut cut) {
  seal(cut);
  // Whichever thread gets here launches the tapes, in order; an interrupted wait loses nothing.
  while (!sealed_.empty()) {
    if (given_up_) throw Error(*given_up_);
    if ((cut == Cut::op || cut == Cut::full) && is_held_back(sealed_.front())) return;
    retire_finished();
    if (in_flight_.size() >= kMostLaunchesInFlight) {
      // Waking once for many launches is cheaper than once for each.
      wait(lock, in_flight_[kMostLaunchesInFlight / 2].number);
    } else if (in_flight_.size() > 1 && bytes_in_flight_ > most_bytes_in_flight(client_)) {
      wait(lock, in_flight_.front().number);
    } else {
      launch_oldest(lock);
    }
  }
}

bool Device::is_held_back(const Sealed& sealed) const {
  return std::ranges::any_of(savepoints_, [&](const Savepoint* savepoint) {
    return savepoint->phase_ == Savepoint::Phase::optimizer &&
           (sealed.counts_on == savepoint || savepoint->is_overwritten_by(*sealed.tape));
  });
}

void Device::Sealed::reopen() {
  tape->unseal();
  *this = {std::move(tape), cut, options_id};
}

// It may instead only take a step towards that, such as waiting for the compiler. The queue can
// change during any wait, so the caller then looks at it anew.
void Device::launch_oldest(Lock& lock) {
  Sealed& oldest = sealed_.front();
  if (!oldest.moves.empty()) return move_inputs(lock);
  Tape& tape = *oldest.tape;
  // Not sooner: by now the tapes before it have let go of what it can take over.
  if (!tape.sealed() && !seal_oldest(lock)) return;
  if (!tape.has_work()) return recycle_oldest();
  for (const ArrayPtr& input : tape.inputs()) {
    failures_.apply_failed_launch(*input);
    // The other ranks count on a collective, and learn from it that the value has failed.
    if (!input->buffer && input->verdict && tape.meeting()) give_buffers(tape, client_, handle_);
    if (!input->buffer)
      return abandon_oldest({ErrorKind::runtime, "the device has been shut down"}, input->verdict);
  }
  const MeetingPtr meeting = tape.meeting();
  try {
    if (!make_ready(lock, oldest)) return;
  } catch (const Error& error) {
    return abandon_oldest(error, nullptr);
  }
  // The plugin would fail all of this launch's results with the trial, and not just the dependent
  // ones.
  for (const ArrayPtr& input : tape.inputs()) {
    if (is_in_flight(input->launch) &&
        in_flight_[input->launch - in_flight_.front().number].is_trial)
      return wait(lock, input->launch);
  }
  if (meeting && !knows_inherited_failures(tape)) return wait(lock, in_flight_.front().number);
  try {
    if (meeting) meeting->announce(fingerprint(tape));
    if (!meeting || meeting->agreed.is_set()) {
      if (meeting && meeting->error) throw Error(*meeting->error);
      launch(tape, oldest.program);
      if (Rehearsal* rehearsal = Rehearsal::current())
        rehearsal->note_launch(tape, *oldest.program, memory_.allocated());
      return recycle_oldest();
    }
  } catch (const Error& error) {
    return abandon_oldest(error, nullptr);
  }
  wait_unlocked(lock, meeting->agreed);
}

// Returns false if it had to wait first. Gradients under a savepoint may be donated once all the
// checks before them have passed.
bool Device::seal_oldest(Lock& lock) {
  Tape& tape = *sealed_.front().tape;
  const auto lender = std::ranges::find_if(savepoints_, [&](const Savepoint* savepoint) {
    return savepoint->phase_ == Savepoint::Phase::backward && !tape.has_new_checks() &&
           savepoint->is_overwritten_by(tape);
  });
  Tape::Leaving leaving;
  if (lender != savepoints_.end()) {
    if (wait_for_checks(lock)) return false;
    if (failures_.pending((*lender)->thread_).empty() && !has_failed_input(tape))
      leaving = [&](const Array& array) { return (*lender)->keeps(array) ? 1 : 0; };
  }
  tape.seal(sealed_.front().options_id, leaving);
  return true;
}

// Returns whether the tape has a compiled program that fits, and throws if it cannot get one.
// Otherwise this has released the lock.
bool Device::make_ready(Lock& lock, Sealed& sealed) {
  if (!sealed.program) sealed.program = programs_.find(*sealed.tape);
  if (!sealed.program && !sealed.approved) {
    announce(lock, sealed);
    return false;
  }
  if (!sealed.program)
    sealed.program = programs_.create(*sealed.tape, sealed.number, sealed.users_line);
  if (!sealed.program->compiled.is_set()) {
    const ProgramPtr program = sealed.program;
    wait_unlocked(lock, program->compiled);
    return false;
  }
  const Program& program = *sealed.program;
  if (program.error) throw Error(*program.error);
  if (program.footprint.scratch > std::max<int64_t>(memory_.available(), 0))
    memory_.refuse(static_cast<double>(program.footprint.scratch));
  return true;
}

// Through the host, because a program for it would have to be compiled for each size.
void Device::move_inputs(Lock& lock) {
  std::vector<Move>& moves = sealed_.front().moves;
  uint64_t latest = 0;
  for (const Move& move : moves) latest = std::max(latest, move.array->launch);
  if (is_in_flight(latest)) return wait(lock, latest);
  for (; !moves.empty(); moves.pop_back()) {
    Array& array = *moves.back().array;
    try {
      failures_.apply_failed_launch(array);
      if (array.buffer && !Rehearsal::is_token(array))
        array.buffer = moved(array, moves.back().layout, client_, handle_);
    } catch (const Error& error) {
      array.buffer = {};
      array.verdict = failed_with(failures_.add(error, thread_of(*sealed_.front().tape)));
    }
    array.held = moves.back().layout;
  }
}

void Device::announce(Lock& lock, Sealed& sealed) {
  const Miss miss = programs_.describe_miss(*sealed.tape, sealed.cut);
  const Tape* const tape = sealed.tape.get();
  sealed.number = miss.number;
  lock.unlock();
  const std::string users_line = observer().before_compile(miss);
  lock.lock();
  // Another thread may have launched it meanwhile.
  for (Sealed& same : sealed_) {
    if (same.tape.get() == tape && same.number >= miss.number)
      std::tie(same.approved, same.users_line) = std::pair(true, users_line);
  }
}

void Device::launch(const Tape& tape, const ProgramPtr& shared_program) {
  const Program& program = *shared_program;
  const timeline::Span span(index_, program.number, tape, sealed_.front().cut);
  arguments_.clear();
  for (const ArrayPtr& input : tape.inputs()) arguments_.push_back(input->buffer.get());
  pjrt::Buffer scalars;
  if (!program.words.passed().empty()) {
    words_.clear();
    const auto pass = [&](const std::vector<int32_t>& all) {
      for (uint32_t word : program.words.passed()) words_.push_back(all[word]);
    };
    tape.meeting() ? pass(words_with_codes(tape)) : pass(tape.words());
    words_type_.dims[0] = std::ssize(words_);
    scalars = client_.upload(handle_, words_type_, words_.data());
    arguments_.push_back(scalars.get());
  }
  results_.assign(tape.outputs().size() + (tape.has_checks() ? 1 : 0), nullptr);
  Meeting* const meeting = tape.meeting().get();
  // The plugin copies a donor that somebody else still holds.
  const bool may_share_donors = meeting != nullptr || sealed_.front().counts_on != nullptr;
  Dims kept;
  for (const Tape::Output& output : tape.outputs()) {
    if (may_share_donors && output.donor != Tape::kNoDonor &&
        tape.inputs()[output.donor].use_count() > 1)
      kept.push_back(output.donor);
  }
  const bool runs = !Rehearsal::shapes_only();
  pjrt::Event done =
      runs ? program.executable.launch(handle_, arguments_, results_,
                                       meeting != nullptr ? meeting->launch_id : 0, kept)
           : token(client_, handle_).defined();
  if (meeting != nullptr) meeting->launched(done);
  span.done_with(done);
  metrics().launches.fetch_add(1, std::memory_order_relaxed);

  const int64_t bytes =
      program.footprint.outputs - program.footprint.aliased + tape.orphaned_upload_bytes();
  bytes_in_flight_ += bytes;
  const bool is_trial = !program.has_run && meeting == nullptr;
  Launch& started =
      in_flight_.emplace_back(Launch{++launch_count_, std::move(done), Checks::trace(tape), bytes,
                                     shared_program, thread_of(tape), is_trial});
  if (has_failed_input(tape)) last_tainted_ = started.number;
  if (is_trial || tape.has_new_checks()) last_checked_ = started.number;
  for (size_t i = 0; i < tape.outputs().size(); ++i) {
    Array& array = tape.result(tape.outputs()[i]);
    array.buffer = runs ? pjrt::Buffer(client_.plugin(), results_[i]) : token(client_, handle_);
    array.launch = started.number;
    if (const int donor = tape.outputs()[i].donor;
        donor != Tape::kNoDonor && !contains(kept, donor)) {
      tape.inputs()[donor]->was_donated = true;
      started.donated.push_back(std::move(tape.inputs()[donor]->buffer));
    }
  }
  if (runs && tape.has_checks()) started.checks->fetch({client_.plugin(), results_.back()});
}

// The cause is the tape's own, or absent if one of its inputs has failed.
void Device::split(size_t position, const std::optional<Error>& cause) {
  Sealed& whole = sealed_[position];
  if (cause)
    metrics().log_split(whole.program ? whole.program->number : whole.number, cause->what());
  const int64_t size = std::ssize(whole.tape->nodes());
  auto halves = whole.tape->divide(std::array{range(size / 2), range(size / 2, size)});
  whole = {std::move(halves[1]), whole.cut, whole.options_id};
  sealed_.insert(sealed_.begin() + static_cast<ptrdiff_t>(position),
                 {std::move(halves[0]), whole.cut, whole.options_id});
}

// Halves a tape that cannot run until the op at fault stands alone, so that only what depends on
// that op fails. A program that was merely too large then runs in parts.
void Device::abandon_oldest(const Error& error, const VerdictPtr& cause) {
  Sealed& oldest = sealed_.front();
  const Node& node = oldest.tape->nodes()[0];
  if (const MeetingPtr& meeting = oldest.tape->meeting()) {
    meeting->abandon(cause && !cause->failures.empty() ? cause->failures[0]->error : error);
  } else if (oldest.tape->nodes().size() > 1) {
    return split(0, cause ? std::nullopt : std::optional(error));
  } else if (cause && node.window.is_written && give_buffers(*oldest.tape, client_, handle_)) {
    return;
  }
  const Error named(error.kind(), concat(error.what(), " (in ", node.op->name, " on tpu)"));
  const VerdictPtr verdict = cause ? cause : failed_with(failures_.add(named, node.thread));
  for (const Tape::Output& output : oldest.tape->outputs())
    oldest.tape->result(output).verdict = verdict;
  recycle_oldest();
}

void Device::recycle_oldest() {
  spare_ = std::move(sealed_.front().tape);
  spare_->clear();
  sealed_.pop_front();
}

const pjrt::Event* Device::Launch::unfinished() const {
  if (!done.ready()) return &done;
  return checks && checks->fetched() && !checks->fetched().ready() ? &checks->fetched() : nullptr;
}

void Device::retire_finished() {
  for (; !in_flight_.empty() && in_flight_.front().unfinished() == nullptr;
       in_flight_.pop_front()) {
    const Launch& oldest = in_flight_.front();
    try {
      oldest.done.await();
      oldest.program->has_run.store(true, std::memory_order_relaxed);
    } catch (const Error& error) {
      failures_.note_failed_launch(oldest.number, launch_count_, error, oldest.program->description,
                                   oldest.thread);
      last_tainted_ = launch_count_;
    }
    if (oldest.checks) {
      oldest.checks->settle(failures_);
      if (oldest.checks->spoiled_any()) last_tainted_ = launch_count_;
    }
    bytes_in_flight_ -= oldest.bytes;
  }
}

bool Device::wait_for_checks(Lock& lock) {
  retire_finished();
  if (!is_in_flight(std::max(last_checked_, last_tainted_))) return false;
  wait(lock, last_checked_);
  wait(lock, last_tainted_);
  return true;
}

bool Device::has_failed_input(const Tape& tape) const {
  return std::ranges::any_of(tape.inputs(),
                             [&](const ArrayPtr& input) { return failures_.has_failed(*input); });
}

void Device::note_refusal() {
  const Lock lock(mutex_);
  failures_.excuse_memory(current_thread, true);
}

void Device::recover() {
  Lock lock(mutex_);
  recover(lock);
}

void Device::recover(Lock& lock) {
  flush(lock, Cut::synchronize);
  wait(lock, launch_count_);
  failures_.overtake(current_thread);
  failures_.excuse_memory(current_thread, false);
}

bool Device::finished(uint64_t launch) {
  const Lock lock(mutex_);
  retire_finished();
  return !is_in_flight(launch);
}

void Device::wait(uint64_t launch) {
  Lock lock(mutex_);
  wait(lock, launch);
}

void Device::wait(Lock& lock, uint64_t launch) {
  for (retire_finished(); is_in_flight(launch); retire_finished()) {
    // The latest is the one most likely to finish last.
    const pjrt::Event* event = in_flight_[launch - in_flight_.front().number].unfinished();
    if (event == nullptr) event = in_flight_.front().unfinished();
    if (event == nullptr) continue;
    if (given_up_) throw Error(*given_up_);
    const auto signal = std::make_shared<Signal>();
    event->on_ready([signal] { signal->set(); });
    std::erase_if(sleepers_, [](const std::weak_ptr<Signal>& old) { return old.expired(); });
    sleepers_.push_back(signal);
    wait_unlocked(lock, *signal);
  }
}

void Device::when_idle(std::function<void()> callback) {
  const Lock lock(mutex_);
  // The last owner to let go calls back.
  const std::shared_ptr<void> token(nullptr,
                                    [callback = std::move(callback)](void*) { callback(); });
  for (const Launch& launch : in_flight_) launch.done.on_ready([token] {});
}

void Device::synchronize() {
  Lock lock(mutex_);
  const bool cuts = !open_->empty();
  flush(lock, Cut::synchronize);
  wait(lock, launch_count_);
  if (cuts) {
    lock.unlock();
    observer().after_cut(describe(Cut::synchronize));
    lock.lock();
  }
  raise_failures(failures_.unread(current_thread));
}

void Device::shut_down() {
  Lock lock(mutex_);
  sealed_.clear();
  if (!given_up_) wait(lock, launch_count_);
}

void Device::give_up(const Error& error) {
  const Lock lock(mutex_);
  if (!given_up_) given_up_ = error;
  for (const std::weak_ptr<Signal>& sleeper : sleepers_) {
    if (const std::shared_ptr<Signal> signal = sleeper.lock()) signal->set();
  }
}

}  // namespace systole::graph

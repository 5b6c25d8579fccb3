#include "graph/device.h"

#include <algorithm>

#include "graph/host_copies.h"
#include "graph/rehearsal.h"
#include "graph/timeline.h"

namespace systole::graph {
namespace {

// The host may run this far ahead. Plugins block at 32, where no signal could reach the wait.
constexpr size_t kMostLaunchesInFlight = 24;
constexpr size_t kMostUnreadFailures = 64;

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

void Device::download(const ArrayPtr& array, void* destination) {
  Lock lock(mutex_);
  const bool cut = wait_for_array(lock, *array);
  const FailurePtr failed_launch = failed_launch_;
  lock.unlock();
  const timeline::Span span(timeline::Work::download, index_, array->type->bytes());
  try {
    // The value is there, so this is short. It must not be interrupted: it writes to the caller.
    if (Rehearsal::current() == nullptr || !Rehearsal::current()->read(*array, destination)) {
      lock.lock();
      Download download(*array, destination);
      lock.unlock();
      download.finish();
    }
  } catch (const Error&) {
    if (failed_launch) failed_launch->reported = true;
    throw;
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

bool Device::wait_for_array(Lock& lock, const Array& array) {
  const bool pending = !array.buffer && !array.verdict, cuts = pending && !open_->empty();
  if (pending) flush(lock, Cut::read);
  wait(lock, array.launch);
  raise_failures(array.verdict);
  require(static_cast<bool>(array.buffer), "the tpu device has been shut down");
  return cuts;
}

uint64_t Device::flush(Cut cut) {
  Lock lock(mutex_);
  flush(lock, cut);
  return launch_count_;
}

ArrayPtr Device::run_alone(const Op& op, hlo::FragmentPtr fragment, const ArrayPtr& input,
                           MeetingPtr meeting) {
  Lock lock(mutex_);
  seal(Cut::collective);
  const Slot operand = open_->use(input);
  ArrayPtr result = open_->array(
      open_->record(op, std::move(fragment), {&operand, 1}, {}, hlo::Precision::highest));
  open_->set_meeting(std::move(meeting));
  flush(lock, Cut::collective);
  return result;
}

void Device::seal(Cut cut) {
  require(captured_tape() == nullptr, "the host needs a value of the graph");
  if (open_->empty()) return;
  metrics().cuts[static_cast<size_t>(cut)].fetch_add(1, std::memory_order_relaxed);
  policy_ = {};
  full_.store(false, std::memory_order_relaxed);
  recently_uploaded_bytes_.store(0, std::memory_order_relaxed);
  const int64_t options_id = programs_.options_id();
  auto [division, replacements, moves] = bounder_.arrange(*open_, cut, memory_.available());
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
}

void Device::flush(Lock& lock, Cut cut) {
  seal(cut);
  // Whichever thread gets here launches the tapes, in order; an interrupted wait loses nothing.
  while (!sealed_.empty()) {
    if (given_up_) throw Error(*given_up_);
    retire_finished();
    if (in_flight_.size() >= kMostLaunchesInFlight) {
      // Waking once for many launches is cheaper than once for each.
      wait(lock, in_flight_[kMostLaunchesInFlight / 2].number);
    } else if (in_flight_.size() > 1 && bytes_in_flight_ > most_bytes_in_flight(client_)) {
      wait(lock, in_flight_.front().number);
    } else if (const ProgramPtr program = sealed_.front().program;
               program && !program->compiled.is_set()) {
      wait_unlocked(lock, program->compiled);
    } else {
      launch_oldest(lock);
    }
  }
}

// Or takes it a step closer, if it has no program yet.
void Device::launch_oldest(Lock& lock) {
  Sealed& oldest = sealed_.front();
  if (!oldest.moves.empty()) return move_inputs(lock);
  Tape& tape = *oldest.tape;
  // Not sooner: by now the tapes before it have let go of what it can take over.
  if (!tape.sealed()) tape.seal(oldest.options_id);
  if (tape.outputs().empty() && !tape.has_checks()) return recycle_oldest();
  for (const ArrayPtr& input : tape.inputs()) {
    if (!input->buffer)
      return abandon_oldest({ErrorKind::runtime, "the device has been shut down"}, input->verdict);
  }
  if (!oldest.program) oldest.program = programs_.find(tape);
  if (!oldest.program && !oldest.approved) return announce_oldest(lock);
  const MeetingPtr meeting = tape.meeting();
  try {
    if (!oldest.program) oldest.program = programs_.create(tape, oldest.number);
    const Program& program = *oldest.program;
    if (!program.compiled.is_set()) return;
    if (program.error) throw Error(*program.error);
    if (program.footprint.scratch > std::max<int64_t>(memory_.available(), 0)) {
      memory_.refuse(static_cast<double>(program.footprint.scratch));
    }
    if (meeting) meeting->announce(fingerprint(tape));
    if (!meeting || meeting->agreed.is_set()) {
      if (meeting && meeting->error) throw Error(*meeting->error);
      launch(tape, program);
      if (Rehearsal* rehearsal = Rehearsal::current())
        rehearsal->note_launch(*oldest.tape, program, memory_.allocated());
      return recycle_oldest();
    }
  } catch (const Error& error) {
    return abandon_oldest(error, nullptr);
  }
  wait_unlocked(lock, meeting->agreed);
}

// Through the host, because a program for it would have to be compiled for each size.
void Device::move_inputs(Lock& lock) {
  std::vector<Move>& moves = sealed_.front().moves;
  uint64_t latest = 0;
  for (const Move& move : moves) latest = std::max(latest, move.array->launch);
  if (!in_flight_.empty() && in_flight_.front().number <= latest) return wait(lock, latest);
  for (; !moves.empty(); moves.pop_back()) {
    Array& array = *moves.back().array;
    try {
      if (array.buffer && !Rehearsal::is_token(array))
        array.buffer = moved(array, moves.back().layout, client_, handle_);
    } catch (const Error& error) {
      array.buffer = {};
      array.verdict = failed(error);
    }
    array.held = moves.back().layout;
  }
}

VerdictPtr Device::failed(const Error& error) {
  const auto failure = std::make_shared<Failure>(error);
  remember(failure);
  return std::make_shared<Verdict>(Verdict{.settled = true, .failures = {failure}});
}

void Device::announce_oldest(Lock& lock) {
  const Miss miss = programs_.describe_miss(*sealed_.front().tape, sealed_.front().cut);
  sealed_.front().number = miss.number;
  lock.unlock();
  observer().before_compile(miss);
  lock.lock();
  // Another thread may have launched it meanwhile.
  if (!sealed_.empty() && sealed_.front().number >= miss.number) sealed_.front().approved = true;
}

void Device::launch(const Tape& tape, const Program& program) {
  const timeline::Span span(index_, program.number, tape, sealed_.front().cut);
  arguments_.clear();
  for (const ArrayPtr& input : tape.inputs()) arguments_.push_back(input->buffer.get());
  pjrt::Buffer scalars;
  if (!program.words.passed().empty()) {
    words_.clear();
    for (uint32_t word : program.words.passed()) words_.push_back(tape.words()[word]);
    words_type_.dims[0] = std::ssize(words_);
    scalars = client_.upload(handle_, words_type_, words_.data());
    arguments_.push_back(scalars.get());
  }
  results_.assign(tape.outputs().size() + (tape.has_checks() ? 1 : 0), nullptr);
  Meeting* const meeting = tape.meeting().get();
  Dims kept;
  for (const Tape::Output& output : tape.outputs()) {
    if (meeting != nullptr && output.donor != Tape::kNoDonor &&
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
  Launch& started =
      in_flight_.emplace_back(Launch{++launch_count_, std::move(done), Checks::trace(tape), bytes});
  for (size_t i = 0; i < tape.outputs().size(); ++i) {
    Array& array = tape.result(tape.outputs()[i]);
    array.buffer = runs ? pjrt::Buffer(client_.plugin(), results_[i]) : token(client_, handle_);
    array.launch = started.number;
    if (const int donor = tape.outputs()[i].donor;
        donor != Tape::kNoDonor && !contains(kept, donor)) {
      started.donated.push_back(std::move(tape.inputs()[donor]->buffer));
    }
  }
  if (runs && tape.has_checks()) started.checks->fetch({client_.plugin(), results_.back()});
}

// Halves a tape that cannot run until the op at fault stands alone, so that only what depends on
// that op fails. A program that was merely too large then runs in parts.
void Device::abandon_oldest(const Error& error, const VerdictPtr& cause) {
  Sealed& oldest = sealed_.front();
  if (const MeetingPtr& meeting = oldest.tape->meeting()) {
    meeting->abandon(cause && !cause->failures.empty() ? cause->failures[0]->error : error);
  } else if (oldest.tape->nodes().size() > 1) {
    const int64_t size = std::ssize(oldest.tape->nodes());
    auto halves = oldest.tape->divide(std::array{range(size / 2), range(size / 2, size)});
    oldest = {std::move(halves[1]), oldest.cut, oldest.options_id};
    sealed_.push_front({std::move(halves[0]), oldest.cut, oldest.options_id});
    return;
  }
  VerdictPtr verdict = cause;
  if (!verdict) {
    const std::string message =
        concat(error.what(), " (in ", oldest.tape->nodes()[0].op->name, " on tpu)");
    verdict = failed({error.kind(), message});
  }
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
    } catch (const Error& error) {
      // PJRT hands the error on to every launch that uses the results: it is still one failure.
      if (!failed_launch_ || failed_launch_->reported)
        remember(failed_launch_ = std::make_shared<Failure>(error));
    }
    if (oldest.checks) {
      for (FailurePtr& failure : oldest.checks->settle()) remember(std::move(failure));
    }
    bytes_in_flight_ -= oldest.bytes;
  }
}

void Device::remember(FailurePtr failure) {
  std::erase_if(unread_, [](const FailurePtr& old) { return old->reported.load(); });
  if (unread_.size() < kMostUnreadFailures) unread_.push_back(std::move(failure));
}

bool Device::finished(uint64_t launch) {
  const Lock lock(mutex_);
  retire_finished();
  return in_flight_.empty() || in_flight_.front().number > launch;
}

void Device::wait(uint64_t launch) {
  Lock lock(mutex_);
  wait(lock, launch);
}

void Device::wait(Lock& lock, uint64_t launch) {
  for (retire_finished(); !in_flight_.empty() && in_flight_.front().number <= launch;
       retire_finished()) {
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
  std::erase_if(unread_, [](const FailurePtr& old) { return old->reported.load(); });
  if (!unread_.empty())
    raise_failures(std::make_shared<Verdict>(Verdict{.failures = std::exchange(unread_, {})}));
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

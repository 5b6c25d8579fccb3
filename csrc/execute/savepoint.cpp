#include "execute/savepoint.h"

#include <algorithm>

#include "execute/device.h"
#include "hlo/library.h"

namespace systole::graph {
namespace {

// Products and foreign code are what a plugin may compile and then refuse to run.
bool may_fail_at_first_launch(const Tape& tape) {
  return std::ranges::any_of(tape.nodes(), [](const Node& node) {
    return node.fragment->has_matmul || !hlo::library::callees(node.fragment->function).empty();
  });
}

}  // namespace

Savepoint::Savepoint(Device& device, Phase phase, const std::vector<ArrayPtr>& arrays)
    : device_(device), phase_(phase) {
  arrays_.reserve(arrays.size());
  for (const ArrayPtr& array : arrays) arrays_.emplace(array.get(), array);
  Lock lock(device_.mutex_);
  // In one program with the update, a check would come too late to decide on donation.
  if (phase_ == Phase::optimizer && device_.open_->has_new_checks())
    device_.flush(lock, Cut::optimizer);
  if (!arrays_.empty()) device_.savepoints_.push_back(this);
}

Savepoint::~Savepoint() {
  if (pjrt::in_forked_child()) return;
  const Lock lock(device_.mutex_);
  release();
}

void Savepoint::release() {
  std::erase(device_.savepoints_, this);
  for (Device::Sealed& sealed : device_.sealed_) {
    if (sealed.counts_on == this) sealed.reopen();
  }
  arrays_.clear();
}

bool Savepoint::is_overwritten_by(const Tape& tape) const {
  const std::vector<bool> overwritten = tape.overwritten_inputs();
  for (size_t i = 0; i < overwritten.size(); ++i) {
    if (overwritten[i] && keeps(*tape.inputs()[i])) return true;
  }
  return false;
}

void Savepoint::vet() {
  Lock lock(device_.mutex_);
  if (phase_ == Phase::optimizer) device_.seal(Cut::optimizer);
  device_.wait_for_checks(lock);
  raise_failures(device_.failures_.pending(thread_));
  const bool is_prepared = phase_ == Phase::backward || prepare(lock);
  // Another thread may have launched some of it meanwhile.
  device_.wait_for_checks(lock);
  if (!is_prepared || has_doubtful_work()) {
    // Only running it can tell. Its results get buffers of their own.
    device_.flush(lock, phase_ == Phase::optimizer ? Cut::optimizer : Cut::backward);
    device_.wait_for_checks(lock);
  }
  raise_failures(device_.failures_.pending(thread_));
}

bool Savepoint::has_doubtful_work() const {
  const auto is_doubtful = [&](const Tape& tape) {
    return tape.has_new_checks() || device_.has_failed_input(tape);
  };
  return (phase_ == Phase::backward && is_doubtful(*device_.open_)) ||
         std::ranges::any_of(device_.sealed_,
                             [&](const Device::Sealed& next) { return is_doubtful(*next.tape); });
}

// Gives each tape in the queue the program that it will run once the arrays are given up. Returns
// false if one of them cannot be vouched for.
bool Savepoint::prepare(Lock& lock) {
  std::deque<Device::Sealed>& queue = device_.sealed_;
  // How many references to each array will have gone when the tape is launched.
  std::unordered_map<const Array*, int> gone;
  const auto leaving = [&](const Array& array) {
    const auto found = gone.find(&array);
    return (found != gone.end() ? found->second : 0) + (keeps(array) ? 1 : 0);
  };
  // The queue may change whenever the lock is released, so the walk then starts again.
  const auto restart = [&] {
    gone.clear();
    return size_t{0};
  };
  bool is_proven = true;
  for (size_t position = 0; position < queue.size();) {
    Device::Sealed& next = queue[position];
    Tape& tape = *next.tape;
    if (!next.moves.empty() && position == 0) {
      device_.move_inputs(lock);
      continue;
    }
    if (!next.moves.empty() || tape.meeting() || tape.has_new_checks() ||
        device_.has_failed_input(tape))
      return false;
    if (!tape.sealed()) {
      tape.seal(next.options_id, leaving);
      next.counts_on = this;
    }
    try {
      if (tape.has_work() && !device_.make_ready(lock, next)) {
        position = restart();
        continue;
      }
    } catch (const Error& error) {
      if (tape.nodes().size() == 1) return false;
      device_.split(position, error);
      continue;
    }
    if (next.program && !next.program->has_run && may_fail_at_first_launch(tape)) is_proven = false;
    for (const ArrayPtr& input : tape.inputs()) ++gone[input.get()];
    for (const Tape::Output& output : tape.outputs()) ++gone[&tape.result(output)];
    ++position;
  }
  return is_proven;
}

void Savepoint::commit() {
  Lock lock(device_.mutex_);
  for (Device::Sealed& sealed : device_.sealed_) {
    if (sealed.counts_on == this) sealed.counts_on = nullptr;
  }
  release();
  if (phase_ == Phase::optimizer) device_.flush(lock, Cut::optimizer);
}

ArrayPtr Savepoint::saved(const Array* array) const {
  const auto found = arrays_.find(array);
  return found == arrays_.end() || found->second->was_donated ? nullptr : found->second;
}

void Savepoint::abandon() {
  const Lock lock(device_.mutex_);
  release();
  if (phase_ == Phase::backward || captured_tape() != nullptr) return;
  if (device_.open_->is_dead()) device_.open_->clear();
  // From the back, since a tape keeps the results of those before it wanted.
  for (size_t i = device_.sealed_.size(); i-- > 0;) {
    const Device::Sealed& sealed = device_.sealed_[i];
    if (sealed.moves.empty() && sealed.tape->is_dead())
      device_.sealed_.erase(device_.sealed_.begin() + static_cast<ptrdiff_t>(i));
  }
}

}  // namespace systole::graph

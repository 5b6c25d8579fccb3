#include "observe/costs.h"

#include "trace/lines.h"

namespace systole::observe {
namespace {

// Finding the line takes microseconds, so a cheaper wait is left out.
constexpr double kLeastWaitSeconds = 100e-6;
// After a longer gap the user has paused, as between a notebook's cells.
constexpr std::chrono::seconds kLongestGap{5};

void add(Costs::Cost& cost, double seconds) { cost = {cost.count + 1, cost.seconds + seconds}; }

}  // namespace

void Costs::waited(const Waited& event) {
  std::unique_lock lock(mutex_);
  const double seconds = std::min(event.seconds, std::exchange(recent_idle_seconds_, 0));
  if (std::exchange(has_compiled_, false) || seconds < kLeastWaitSeconds) return;
  lock.unlock();
  const hlo::SourceLine* const line = lines::current();
  lock.lock();
  if (line != nullptr) add(totals_.waits[*line], seconds);
}

void Costs::ran_on_cpu(const std::string& op, double seconds) {
  const hlo::SourceLine* const line = lines::current();
  const std::lock_guard lock(mutex_);
  if (line != nullptr) add(totals_.fallbacks[{*line, op}], seconds);
}

void Costs::sized(int64_t exact_bytes, int64_t padded_bytes) {
  const std::lock_guard lock(mutex_);
  totals_.exact_bytes += static_cast<double>(exact_bytes);
  totals_.padded_bytes += static_cast<double>(padded_bytes);
}

void Costs::compiled(const Compiled& /*event*/) {
  const std::lock_guard lock(mutex_);
  has_compiled_ = true;
  idle_since_.reset();
}

void Costs::launched(const Launched& event) {
  const Clock::time_point start = Clock::now();
  const bool is_done = event.done->is_set();
  {
    const std::lock_guard lock(mutex_);
    if (launches_running_ == 0 && idle_since_ && start - *idle_since_ < kLongestGap) {
      const std::chrono::duration<double> gap = start - std::min(start, *idle_since_);
      totals_.idle_seconds += gap.count();
      recent_idle_seconds_ += gap.count();
    }
    idle_since_ = start;
    if (is_done) return;
    ++launches_running_;
  }
  event.done->on_set([this] {
    const std::lock_guard lock(mutex_);
    if (--launches_running_ == 0) idle_since_ = Clock::now();
  });
}

Costs::Totals Costs::totals() const {
  const std::lock_guard lock(mutex_);
  return totals_;
}

Costs& costs() {
  // Never destroyed: other threads may still count while the process exits.
  static auto& instance = *new Costs;
  add_listener(instance);
  return instance;
}

}  // namespace systole::observe

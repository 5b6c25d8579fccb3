#include "simulator/control.h"

#include <map>
#include <random>
#include <utility>

#include "base/error.h"

namespace systole::simulator::control {
namespace {

using Seconds = std::chrono::duration<double>;

// For a PJRT call or a kind of work.
struct Orders {
  int holds = 0;
  bool aborts = false;
  Seconds delay{};
  std::optional<std::mt19937_64> random;
  int64_t calls_to_pass = 0;
  int64_t calls_to_fail = 0;
  Injected failure;
};

template <class Value>
struct ByName : std::map<std::string, Value, std::less<>> {
  Value& of(std::string_view name) {
    const auto found = this->find(name);
    return found != this->end() ? found->second : (*this)[std::string(name)];
  }
};

struct State {
  std::mutex mutex;
  std::condition_variable ordered, counted;
  ByName<Orders> orders;
  ByName<int64_t> counts;
  int64_t resets = 0;
  std::optional<int64_t> capacity;
  std::optional<Seconds> patience;
  bool overruns_structs = false, corrupts_downloads = false;
  // No reset ends this, since arrays that share a buffer must never be donated.
  bool repeats_results = false;
  std::string wrapped_library;

  // Work that is under way.
  int64_t compiles = 0, launches = 0, downloads = 0;
  Clock::time_point compiles_counted_until;
  // Whether the device has had work ever since the last round trip began.
  bool trip_is_open = false;
};

State& state = *new State;

void add(std::string_view name, int64_t amount) {
  state.counts.of(name) += amount;
  state.counted.notify_all();
}

int64_t nanoseconds(Clock::duration time) { return std::chrono::nanoseconds(time).count(); }

void count_compile_time() {
  const Clock::time_point now = Clock::now();
  const int64_t passed = nanoseconds(now - std::exchange(state.compiles_counted_until, now));
  add("compile_nanoseconds", passed * state.compiles);
  add("compiling_nanoseconds", state.compiles > 0 ? passed : 0);
}

void end_work(int64_t& under_way) {
  --under_way;
  if (state.launches + state.downloads == 0) state.trip_is_open = false;
}

}  // namespace

Injected enter(std::string_view call) {
  std::unique_lock lock(state.mutex);
  add(call, 1);
  Orders& orders = state.orders.of(call);
  if (orders.aborts) std::abort();
  state.ordered.wait(lock, [&] { return orders.holds == 0; });
  if (orders.calls_to_fail == 0 || orders.calls_to_pass-- > 0) return {};
  --orders.calls_to_fail;
  add("failures", 1);
  return orders.failure;
}

Delay::Delay(std::string_view kind) : kind_(kind) {
  const std::lock_guard lock(state.mutex);
  Orders& orders = state.orders.of(kind);
  const double part = orders.random ? std::uniform_real_distribution()(*orders.random) : 1;
  length = std::chrono::duration_cast<Clock::duration>(orders.delay * part);
  resets_ = state.resets;
}

Clock::time_point Delay::sit_out(Clock::time_point start) const {
  std::unique_lock lock(state.mutex);
  const bool cut_short = length.count() > 0 && state.ordered.wait_until(lock, start + length, [&] {
    return state.resets != resets_;
  });
  const Orders& orders = state.orders.of(kind_);
  if (!cut_short && orders.holds == 0) return start + length;
  state.ordered.wait(lock, [&] { return orders.holds == 0; });
  return Clock::now();
}

Compiling::Compiling() {
  const std::lock_guard lock(state.mutex);
  count_compile_time();
  ++state.compiles;
}

Compiling::~Compiling() {
  const std::lock_guard lock(state.mutex);
  count_compile_time();
  --state.compiles;
}

void launch_began() {
  const std::lock_guard lock(state.mutex);
  ++state.launches;
}

void launch_ended(Clock::duration busy) {
  const std::lock_guard lock(state.mutex);
  add("busy_nanoseconds", nanoseconds(busy));
  end_work(state.launches);
}

// A download adds no latency if it travels beside another, or if it is queued behind a launch that
// an earlier download has already made the host wait for.
void download_began(bool buffer_is_ready) {
  const std::lock_guard lock(state.mutex);
  const bool shares_a_trip = state.downloads > 0 || (state.trip_is_open && !buffer_is_ready);
  if (!shares_a_trip) add("round_trips", 1);
  add("downloads_begun", 1);
  ++state.downloads;
  state.trip_is_open = true;
}

void download_ended() {
  const std::lock_guard lock(state.mutex);
  end_work(state.downloads);
}

int64_t capacity(int64_t published) {
  const std::lock_guard lock(state.mutex);
  return state.capacity.value_or(published);
}

Clock::duration patience() {
  const std::lock_guard lock(state.mutex);
  return std::chrono::duration_cast<Clock::duration>(
      state.patience.value_or(std::chrono::hours(1)));
}

bool overruns_structs() {
  const std::lock_guard lock(state.mutex);
  return state.overruns_structs;
}

bool corrupts_downloads() {
  const std::lock_guard lock(state.mutex);
  return state.corrupts_downloads;
}

bool repeats_results() {
  const std::lock_guard lock(state.mutex);
  return state.repeats_results;
}

std::string wrapped_library() {
  const std::lock_guard lock(state.mutex);
  return state.wrapped_library;
}

#pragma GCC visibility push(default)
extern "C" {

void simulator_hold(const char* name, int change) {
  const std::lock_guard lock(state.mutex);
  int& holds = state.orders.of(name).holds;
  // A reset may have ended the hold already.
  holds = std::max(holds + change, 0);
  state.ordered.notify_all();
}

void simulator_delay(const char* kind, double seconds, bool is_random, int64_t seed) {
  const std::lock_guard lock(state.mutex);
  Orders& orders = state.orders.of(kind);
  orders.delay = Seconds(seconds);
  orders.random = is_random ? std::optional(std::mt19937_64(seed)) : std::nullopt;
}

void simulator_fail(const char* call, int64_t after, int64_t times, bool late, bool out_of_memory) {
  const std::lock_guard lock(state.mutex);
  Orders& orders = state.orders.of(call);
  orders.calls_to_pass = after;
  orders.calls_to_fail = times;
  const auto code = out_of_memory ? PJRT_Error_Code_RESOURCE_EXHAUSTED : PJRT_Error_Code_INTERNAL;
  orders.failure = {PJRT_Error(code, concat("a failure was injected into ", call)), late};
}

// Returns the count once it is at least `least`, or when the time is up.
int64_t simulator_count(const char* name, int64_t least, double seconds) {
  std::unique_lock lock(state.mutex);
  count_compile_time();
  const int64_t& count = state.counts.of(name);
  state.counted.wait_for(lock, Seconds(seconds), [&] { return count >= least; });
  return count;
}

void simulator_set_capacity(int64_t bytes) {
  const std::lock_guard lock(state.mutex);
  state.capacity = bytes;
}

void simulator_set_patience(double seconds) {
  const std::lock_guard lock(state.mutex);
  state.patience = Seconds(seconds);
}

void simulator_overrun_structs(bool overrun) {
  const std::lock_guard lock(state.mutex);
  state.overruns_structs = overrun;
}

void simulator_corrupt_downloads() {
  const std::lock_guard lock(state.mutex);
  state.corrupts_downloads = true;
}

void simulator_repeat_results() {
  const std::lock_guard lock(state.mutex);
  state.repeats_results = true;
}

void simulator_abort(const char* call) {
  const std::lock_guard lock(state.mutex);
  state.orders.of(call).aborts = true;
}

void simulator_wrap(const char* library) {
  const std::lock_guard lock(state.mutex);
  state.wrapped_library = library;
}

void simulator_reset() {
  const std::lock_guard lock(state.mutex);
  // Waiting threads refer to the entries.
  for (auto& [name, orders] : state.orders) orders = {};
  ++state.resets;
  state.capacity.reset();
  state.patience.reset();
  state.overruns_structs = state.corrupts_downloads = false;
  state.ordered.notify_all();
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace systole::simulator::control

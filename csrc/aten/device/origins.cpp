#include "aten/device/origins.h"

#include <chrono>
#include <map>
#include <mutex>

#include "trace/lines.h"

namespace systole::aten {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kLeastBytes = 1 << 20;
// Finding lines takes at most one part in this many of any long enough time.
constexpr int64_t kShareOfTime = 500;
constexpr std::chrono::seconds kLongEnough{10};

struct State {
  std::atomic<Clock::time_point> paid_off;
  std::mutex mutex;
  std::map<std::pair<int, const SourceLine*>, Origin> origins;
};
State& state = *new State;

}  // namespace

Origin* origin_for(int device, int64_t bytes) {
  if (bytes < kLeastBytes) return nullptr;
  const Clock::time_point start = Clock::now(), paid_off = state.paid_off;
  if (paid_off > start + kLongEnough) return nullptr;
  const SourceLine* const line = trace::lines::current();
  // One long wait for the GIL must not end the search for long.
  const auto cost =
      std::min<Clock::duration>((Clock::now() - start) * kShareOfTime, kLongEnough / 10);
  state.paid_off = std::max(paid_off, start) + cost;
  const std::lock_guard lock(state.mutex);
  return line == nullptr ? nullptr : &state.origins[{device, line}];
}

std::vector<std::tuple<SourceLine, int64_t, int64_t>> origins_on(int device) {
  std::vector<std::tuple<SourceLine, int64_t, int64_t>> found;
  const std::lock_guard lock(state.mutex);
  for (const auto& [key, origin] : state.origins) {
    if (key.first == device && origin.tensors > 0)
      found.emplace_back(*key.second, origin.bytes, origin.tensors);
  }
  return found;
}

}  // namespace systole::aten

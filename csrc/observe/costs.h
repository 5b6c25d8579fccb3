#pragma once

#include <map>
#include <mutex>

#include "observe/listener.h"

namespace systole::observe {

// Estimates the time that the process loses other than by compiling, for explain()'s advice.
class Costs final : public Listener {
 public:
  struct Cost {
    int64_t count = 0;
    double seconds = 0;
  };
  struct Totals {
    // By line. A wait costs what host and device could have overlapped without it: the time that
    // the host waited, or that the device stood idle since the last wait, whichever is less.
    std::map<hlo::SourceLine, Cost> waits;
    // By line and op.
    std::map<std::pair<hlo::SourceLine, std::string>, Cost> fallbacks;
    // The gaps between launches, but for those that a compile or a long pause explains.
    double idle_seconds = 0;
    // Of the results of all ops.
    double exact_bytes = 0, padded_bytes = 0;
  };

  Totals totals() const;

 private:
  using Clock = std::chrono::steady_clock;

  void waited(const Waited& event) override;
  void ran_on_cpu(const std::string& op, double seconds) override;
  void sized(int64_t exact_bytes, int64_t padded_bytes) override;
  void compiled(const Compiled& event) override;
  void launched(const Launched& event) override;

  mutable std::mutex mutex_;
  Totals totals_;
  int64_t launches_running_ = 0;
  // Unset if this gap does not count.
  std::optional<Clock::time_point> idle_since_;
  // Since the last wait.
  double recent_idle_seconds_ = 0;
  bool has_compiled_ = false;
};

// It listens from the first call.
Costs& costs();

}  // namespace systole::observe

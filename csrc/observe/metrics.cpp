#include "observe/metrics.h"

namespace systole::graph {

const char* describe(Cut cut) {
  constexpr std::array<const char*, static_cast<size_t>(Cut::count)> descriptions{
      "an op in Strict or Debug mode", "a read by the host",          "synchronize()",
      "the end of backward",           "the end of optimizer.step()", "the bound on pending work",
      "a change of settings",          "an event or stream query",    "a collective"};
  return descriptions[static_cast<size_t>(cut)];
}

int64_t Metrics::count_fallback(const std::string& op) {
  const std::lock_guard lock(mutex_);
  return ++fallbacks_[op];
}

std::map<std::string, int64_t> Metrics::fallbacks() const {
  const std::lock_guard lock(mutex_);
  return fallbacks_;
}

void Metrics::log(CompileRecord record) {
  ++(record.from_disk ? disk_hits : compiles);
  if (!record.from_disk) compile_nanoseconds += static_cast<int64_t>(record.seconds * 1e9);
  const std::lock_guard lock(mutex_);
  if (compile_log_.size() == 1000) compile_log_.pop_front();
  compile_log_.push_back(record);
}

std::deque<CompileRecord> Metrics::compile_log() const {
  const std::lock_guard lock(mutex_);
  return compile_log_;
}

void Metrics::log_split(int64_t program, const std::string& cause) {
  ++splits;
  const std::lock_guard lock(mutex_);
  SplitRecord& record = split_log_[program];
  record = {record.count + 1, cause};
  if (split_log_.size() > 200) split_log_.erase(split_log_.begin());
}

std::map<int64_t, SplitRecord> Metrics::split_log() const {
  const std::lock_guard lock(mutex_);
  return split_log_;
}

Metrics& metrics() {
  // Never destroyed: other threads may still count while the process exits.
  static auto& instance = *new Metrics;
  return instance;
}

}  // namespace systole::graph

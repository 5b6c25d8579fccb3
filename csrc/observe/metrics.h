#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string>

namespace systole::graph {

// Why a tape was cut.
enum class Cut : uint8_t {
  op,
  read,
  synchronize,
  backward,
  optimizer,
  full,
  settings,
  event,
  collective,
  count
};
const char* describe(Cut cut);

struct CompileRecord {
  int64_t number;
  bool from_disk;
  double seconds;
};

// A program that could not be compiled or did not fit, and whose tape was run in halves.
struct SplitRecord {
  int64_t count = 0;
  std::string cause;
};

// Totals for the process.
class Metrics {
 public:
  std::atomic<int64_t> compiles = 0, compile_nanoseconds = 0, disk_hits = 0, launches = 0, ops = 0;
  std::atomic<int64_t> bytes_to_device = 0, bytes_from_device = 0, splits = 0;
  std::array<std::atomic<int64_t>, static_cast<size_t>(Cut::count)> cuts{};

  // Returns how often `op` has fallen back, this time included.
  int64_t count_fallback(const std::string& op);
  std::map<std::string, int64_t> fallbacks() const;
  // Counts it too. Only the latest records are kept.
  void log(CompileRecord record);
  std::deque<CompileRecord> compile_log() const;
  void log_split(int64_t program, const std::string& cause);
  // By program, for the latest ones.
  std::map<int64_t, SplitRecord> split_log() const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, int64_t> fallbacks_;
  std::deque<CompileRecord> compile_log_;
  std::map<int64_t, SplitRecord> split_log_;
};

Metrics& metrics();

}  // namespace systole::graph

#pragma once

#include <atomic>

#include "compile/program_cache.h"
#include "execute/executor.h"

namespace systole::execute {

// What a device's memory holds, in bytes.
struct MemoryReport {
  // All that is known to be taken. Results in flight are mostly tensors, and count only as those.
  int64_t reserved() const { return std::max(tensors + code + scratch, in_use.value_or(0)); }

  int64_t tensors, code;
  // Of the launches in flight: the most scratch of any, and all their results.
  int64_t scratch, in_flight;
  // By the plugin's own count, if it keeps one.
  std::optional<int64_t> in_use;
};

// The bytes that a device's tensors take, or will take once they are computed. It follows the
// user's program, and not the device, so a tensor that cannot fit is refused at its own op.
class MemoryLedger {
 public:
  MemoryLedger(const Executor& executor, PJRT_Device* device);

  // Throws an out-of-memory error where `bytes` more do not fit.
  void reserve(int64_t bytes) {
    const int64_t now = allocated_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    if (now > limit()) {
      release(bytes);
      refuse(static_cast<double>(bytes));
    }
    if (now > peak()) peak_.store(now, std::memory_order_relaxed);
  }
  void release(int64_t bytes) { allocated_.fetch_sub(bytes, std::memory_order_relaxed); }
  [[noreturn, gnu::cold]] void refuse(double bytes) const;
  // For a program that was cut when tensors took `tensor_bytes`.
  Error lack_of_scratch(int64_t bytes, int64_t tensor_bytes) const;
  // Adds the figures to an out-of-memory error of the plugin's.
  Error with_figures(const Error& error) const;

  int64_t capacity() const { return capacity_; }
  int64_t limit() const { return limit_.load(std::memory_order_relaxed); }
  int64_t allocated() const { return allocated_.load(std::memory_order_relaxed); }
  int64_t available() const { return limit() - allocated(); }
  int64_t peak() const { return peak_.load(std::memory_order_relaxed); }
  void set_limit(int64_t bytes) { limit_ = bytes; }
  void reset_peak();

  // The launch queue tells it these two.
  void note_launch(int64_t tensor_bytes, int64_t scratch);
  void set_in_flight(int64_t results, int64_t scratch);
  // The plugin's, with our limit if that is lower.
  std::optional<pjrt::MemoryStats> stats() const;
  MemoryReport report() const;
  int64_t peak_reserved() const { return std::max(peak(), peak_reserved_.load()); }

 private:
  std::string figures(int64_t tensor_bytes) const;
  void raise_peak_reserved(int64_t bytes) const;

  const Executor& executor_;
  PJRT_Device* const device_;
  const bool plugin_counts_;
  const int64_t capacity_;
  std::atomic<int64_t> limit_, allocated_ = 0, peak_ = 0, in_flight_ = 0, scratch_ = 0;
  mutable std::atomic<int64_t> peak_reserved_ = 0;
};

// What all parts of one device work with. None of it needs the device's lock.
struct DeviceResources {
  const int index;
  PJRT_Device* const handle;
  Executor& executor;
  compile::ProgramCache& programs;
  MemoryLedger memory{executor, handle};
};

}  // namespace systole::execute

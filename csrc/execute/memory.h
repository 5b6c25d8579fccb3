#pragma once

#include <atomic>

#include "base/error.h"

namespace systole::execute {

// The bytes that a device's tensors take, or will take once they are computed.
class MemoryLedger {
 public:
  explicit MemoryLedger(int64_t capacity) : capacity_(capacity), limit_(capacity) {}

  // Throws an out-of-memory error where `bytes` more do not fit.
  void reserve(int64_t bytes) {
    const int64_t now = allocated_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    if (now > limit()) {
      release(bytes);
      refuse(bytes);
    }
    if (now > peak()) peak_.store(now, std::memory_order_relaxed);
  }
  void release(int64_t bytes) { allocated_.fetch_sub(bytes, std::memory_order_relaxed); }
  [[noreturn, gnu::cold]] void refuse(double bytes) const {
    throw Error(ErrorKind::out_of_memory,
                concat("TPU out of memory. Tried to allocate ", format_bytes(bytes),
                       ". The device allows ", format_bytes(static_cast<double>(limit())),
                       ", of which tensors take ", format_bytes(static_cast<double>(allocated())),
                       ". Free some tensors or use smaller ones."));
  }

  int64_t capacity() const { return capacity_; }
  int64_t limit() const { return limit_.load(std::memory_order_relaxed); }
  int64_t allocated() const { return allocated_.load(std::memory_order_relaxed); }
  int64_t available() const { return limit() - allocated(); }
  int64_t peak() const { return peak_.load(std::memory_order_relaxed); }
  void set_limit(int64_t bytes) { limit_ = bytes; }
  void reset_peak() { peak_ = allocated(); }

 private:
  const int64_t capacity_;
  std::atomic<int64_t> limit_, allocated_ = 0, peak_ = 0;
};

}  // namespace systole::execute

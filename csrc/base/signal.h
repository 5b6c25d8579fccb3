#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

namespace systole {

using Lock = std::unique_lock<std::mutex>;

// Set once by one thread, and waited for by others.
class Signal {
 public:
  void set();
  bool is_set() const { return set_.load(std::memory_order_acquire); }
  // Never call this under a lock: it may throw, and may take the GIL.
  void wait();
  // Releases the lock meanwhile. If it throws, the lock stays released.
  void wait_without(Lock& lock);

 private:
  std::atomic<bool> set_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// A waiter calls `poll` until it returns true; each call blocks for a short while. The embedding
// language supplies one that releases its lock and lets Ctrl-C through.
using Waiter = void (*)(const std::function<bool()>& poll);
void set_waiter(Waiter waiter);

}  // namespace systole

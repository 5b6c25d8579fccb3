#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace systole {

using Lock = std::unique_lock<std::mutex>;

// Releases a lock for as long as it lives.
class Unlocked {
 public:
  explicit Unlocked(Lock& lock) : lock_(lock) { lock_.unlock(); }
  ~Unlocked() { lock_.lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  Lock& lock_;
};

// Set once by one thread, and waited for by others.
class Signal {
 public:
  void set();
  bool is_set() const { return set_.load(std::memory_order_acquire); }
  // Never call this under a lock: it may throw, and may take the GIL.
  void wait();
  // Calls back at once, or later on the thread that sets it, which may hold any lock.
  void on_set(std::function<void()> callback);

 private:
  std::atomic<bool> set_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::function<void()>> callbacks_;
};
using SignalPtr = std::shared_ptr<Signal>;

// Wakes the one thread of ours that waits for it. It may be rung under any lock.
class Doorbell {
 public:
  void ring();
  // Returns at once if it has been rung since the last wait. It never takes the GIL.
  void wait();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool has_rung_ = false;
};

// A waiter calls `poll` until it returns true; each call blocks for a short while. The embedding
// language supplies one that releases its lock and lets Ctrl-C through.
using Waiter = void (*)(const std::function<bool()>& poll);
void set_waiter(Waiter waiter);

}  // namespace systole

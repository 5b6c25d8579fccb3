#include "base/signal.h"

namespace systole {
namespace {

std::atomic<Waiter> current_waiter = +[](const std::function<bool()>& poll) {
  while (!poll()) continue;
};

}  // namespace

void Signal::set() {
  {
    const std::lock_guard lock(mutex_);
    set_.store(true, std::memory_order_release);
  }
  changed_.notify_all();
}

void Signal::wait() {
  if (is_set()) return;
  current_waiter.load()([this] {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, std::chrono::milliseconds(50), [this] { return is_set(); });
  });
}

void Signal::wait_without(Lock& lock) {
  lock.unlock();
  wait();
  lock.lock();
}

void set_waiter(Waiter waiter) { current_waiter = waiter; }

}  // namespace systole

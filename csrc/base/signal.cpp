#include "base/signal.h"

#include <utility>

namespace systole {
namespace {

std::atomic<Waiter> current_waiter = +[](const std::function<bool()>& poll) {
  while (!poll()) continue;
};

}  // namespace

void Signal::set() {
  Lock lock(mutex_);
  const auto callbacks = std::move(callbacks_);
  set_.store(true, std::memory_order_release);
  lock.unlock();
  changed_.notify_all();
  for (const auto& callback : callbacks) callback();
}

void Signal::wait() {
  if (is_set()) return;
  current_waiter.load()([this] {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, std::chrono::milliseconds(50), [this] { return is_set(); });
  });
}

void Signal::on_set(std::function<void()> callback) {
  if (const Lock lock(mutex_); !is_set()) return callbacks_.push_back(std::move(callback));
  callback();
}

void Doorbell::ring() {
  if (const Lock lock(mutex_); std::exchange(has_rung_, true)) return;
  changed_.notify_one();
}

void Doorbell::wait() {
  Lock lock(mutex_);
  changed_.wait(lock, [this] { return std::exchange(has_rung_, false); });
}

void set_waiter(Waiter waiter) { current_waiter = waiter; }

}  // namespace systole

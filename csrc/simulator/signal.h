#pragma once

#include <pjrt_c_api.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

struct PJRT_Error : std::runtime_error {
  PJRT_Error(PJRT_Error_Code code, const std::string& message)
      : std::runtime_error(message), code(code) {}
  PJRT_Error_Code code;
};

namespace systole::simulator {

using Clock = std::chrono::steady_clock;
// Empty for success.
using Status = std::optional<PJRT_Error>;

template <class Work>
Status status_of(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const PJRT_Error& error) {
    return error;
  } catch (const std::exception& error) {
    return PJRT_Error(PJRT_Error_Code_INVALID_ARGUMENT, error.what());
  }
}

// The end of a piece of work. It is set once.
class Signal {
 public:
  struct End {
    Status status;
    // When it was due, which is earlier than when a thread woke up to set it.
    Clock::time_point time;
  };

  void set(const Status& status, Clock::time_point time) {
    std::unique_lock lock(mutex_);
    end_ = {status, time};
    const auto callbacks = std::move(callbacks_);
    lock.unlock();
    changed_.notify_all();
    for (const auto& callback : callbacks) callback(*end_);
  }

  bool is_set() {
    const std::lock_guard lock(mutex_);
    return end_.has_value();
  }

  const End& wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return end_.has_value(); });
    return *end_;
  }

  // Runs at once if it is set, and else on the thread that sets it.
  void then(std::function<void(const End&)> callback) {
    std::unique_lock lock(mutex_);
    if (!end_) return callbacks_.push_back(std::move(callback));
    lock.unlock();
    callback(*end_);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<End> end_;
  std::vector<std::function<void(const End&)>> callbacks_;
};

using SignalPtr = std::shared_ptr<Signal>;

}  // namespace systole::simulator

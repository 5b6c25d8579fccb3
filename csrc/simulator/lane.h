#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace systole::simulator {

// A thread that does jobs in order. It must last until the process ends.
class Lane {
 public:
  void push(std::function<void()> job) {
    std::call_once(started_, [this] {
      std::thread([this] {
        while (true) next()();
      }).detach();
    });
    std::unique_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    lock.unlock();
    changed_.notify_one();
  }

 private:
  std::function<void()> next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !jobs_.empty(); });
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  std::once_flag started_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
};

}  // namespace systole::simulator

#pragma once

#include <thread>

#include "execute/launcher.h"

namespace systole::execute {

// Decides which thread works through a device's jobs, and when. That is the device's launch thread,
// except on the CPU plugin, where a thread that has one job or has to wait anyway does it itself.
//
// The device's lock guards it, and each method that takes a Lock may release it. Those are for the
// user's threads. If Ctrl-C interrupts one, nothing is lost: the jobs stay.
class Scheduler {
 public:
  Scheduler(std::mutex& mutex, DeviceResources& device, JobQueue& queue, Launcher& launcher,
            Waits& waits)
      : mutex_(mutex), device_(device), queue_(queue), launcher_(launcher), waits_(waits) {}
  ~Scheduler();

  // Finds the new tapes' programs, and starts to compile those that are missing.
  void announce(Lock& lock);
  // Call after a cut. It returns at once, unless the host is far ahead or there is a collective,
  // which the other ranks must be able to count on.
  void hand_over(Lock& lock);
  // Until that job and all before it have had their turn, even those that a savepoint holds back.
  void wait_for(Lock& lock, JobId job);
  // The same, but it does not wait.
  void hurry(Lock& lock, JobId job);
  // Until the queue is empty, or its oldest job is held back.
  void drain(Lock& lock) { run_until(lock, {queue_.latest(), /*is_needed=*/false}); }

  // The job that a thread is working on with the lock released, if any. It must be left alone.
  const Job* current() const { return is_busy_ ? &queue_.jobs().front() : nullptr; }
  // Call after changing the jobs, or closing a step.
  void reconsider();
  // For the process's exit. The jobs that are left run only if a later call needs the device.
  void pause(Lock& lock);

 private:
  struct Goal {
    JobId job;
    bool is_needed;
  };

  bool is_held_back(const Job& job) const;
  bool is_reached(const Goal& goal) const;
  void run_until(Lock& lock, Goal goal);
  void sleep(Lock& lock, const Goal& goal);
  bool can_advance() const;
  // Returns whether there may be more to do at once.
  bool advance(Lock& lock);
  void wake_sleepers();
  void wake_thread();
  void work();

  std::mutex& mutex_;
  DeviceResources& device_;
  JobQueue& queue_;
  Launcher& launcher_;
  Waits& waits_;

  bool is_busy_ = false;
  // Up to here nothing is held back.
  JobId needed_;
  // What the oldest job waits for. It rings the bell.
  SignalPtr blocker_;
  std::vector<std::pair<Goal, SignalPtr>> sleepers_;
  bool is_paused_ = false, is_exiting_ = false, is_destroyed_ = false;
  const std::shared_ptr<Doorbell> bell_ = std::make_shared<Doorbell>();
  std::thread thread_;
};

}  // namespace systole::execute

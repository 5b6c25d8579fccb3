#pragma once

#include "execute/launch_queue.h"

namespace systole::execute {

// Gives the oldest job its turn: launches it, splits it, or fails what it would have made. It never
// waits and never calls Python, so any thread can do this, but only one at a time.
class Launcher {
 public:
  Launcher(DeviceResources& device, JobQueue& queue, LaunchQueue& launches, FailureLog& failures)
      : device_(device), queue_(queue), launches_(launches), failures_(failures) {}

  // Returns what the job has to wait for, or null if there may be more to do at once. It releases
  // the lock while it calls the plugin.
  SignalPtr advance(Lock& lock);

  // Starts to compile the job's program.
  void create_program(Job& job, ProgramId id, const std::string& users_line);
  // Why a job whose program is compiled cannot be launched, if that is known already.
  std::optional<Error> obstacle_to(const Job& job) const;
  // Replaces a job by its halves. The cause is its own, or absent if one of its inputs has failed.
  void split(JobQueue::Jobs::iterator job, const std::optional<Error>& cause);

 private:
  Job& oldest() { return queue_.jobs().front(); }
  void remove_oldest() { queue_.remove(queue_.jobs().begin()); }

  SignalPtr advance_tape(Lock& lock, Job& job);
  // Returns a compile that it has to wait for, if there is one.
  SignalPtr announce(Rendezvous& rendezvous);
  // Each of these returns false if the job has to wait or is gone.
  bool pass_gate(Job& job);
  bool check_inputs(Lock& lock, Job& job);
  bool wait_for(Job& job, LaunchId launch);
  bool choose_kept_donors(Job& job, Dims& kept);

  void handle_refusal(Lock& lock, Job& job, const Error& error);
  bool is_worth_splitting(const Job& job, const Error& error) const;
  void abandon_oldest(Lock& lock, const Error& error, bool may_split,
                      const ErrorStatePtr& inherited = nullptr);
  void skip_oldest();
  bool replace_failed_inputs(Lock& lock, const Tape& tape);

  DeviceResources& device_;
  JobQueue& queue_;
  LaunchQueue& launches_;
  FailureLog& failures_;
};

}  // namespace systole::execute

#pragma once

#include <deque>

#include "execute/checks.h"
#include "execute/job_queue.h"
#include "execute/scalar_buffers.h"
#include "execute/waits.h"

namespace systole::execute {

// A device's launches that may still be running, oldest first. The device's lock guards it, and
// each method that takes a Lock may release it.
class LaunchQueue {
 public:
  LaunchQueue(DeviceResources& device, FailureLog& failures, Waits& waits)
      : device_(device), failures_(failures), waits_(waits), scalars_(device) {}

  // Gives the tape's outputs their buffers. The donors at the positions `kept` are copied. If the
  // plugin refuses, this throws and nothing has changed. One thread at a time calls it.
  void launch(Lock& lock, const Job& job, const Dims& kept);
  // Starts the upload of the scalars that the launch will take.
  pjrt::CompletionPtr send_scalars(Lock& lock, const Job& job);
  // Takes in the outcome of the launches that have finished.
  void retire_finished();

  LaunchId latest() const { return latest_; }
  LaunchId oldest() const { return in_flight_.front().id; }
  // These are all as of the last `retire_finished`.
  bool is_in_flight(LaunchId id) const { return !in_flight_.empty() && oldest() <= id; }
  // A plugin may refuse a program only when it runs it, so such a launch can still fail as a whole.
  bool is_first_run_in_flight(LaunchId id) const { return is_in_flight(id) && at(id).is_first_run; }
  // The last one in flight for that job or an earlier one, if any.
  LaunchId last_up_to(JobId job) const;
  // The last in which a failure may yet come to light, if any.
  LaunchId last_in_doubt() const;
  // What has to end before there is room for the job, if anything.
  SignalPtr in_the_way_of(const Job& job) const;

  // Something that a launch in flight, or one before it, has yet to do. Null if they have all
  // finished meanwhile.
  SignalPtr unfinished(LaunchId id) const;
  // For that launch and all before it.
  void wait(Lock& lock, LaunchId id);
  // Keeps `token` until what has been launched is finished.
  void hold_until_idle(const std::shared_ptr<void>& token) const;

 private:
  struct Launch {
    SignalPtr unfinished() const;

    JobId job;
    compile::ProgramPtr program;
    ThreadId thread;
    bool is_first_run;
    // Of the memory that it holds until it finishes.
    int64_t bytes;
    LaunchId id = {};
    pjrt::CompletionPtr done = nullptr;
    std::unique_ptr<Status> status = nullptr;
    std::unique_ptr<Checks> checks = nullptr;
    // What was still making its inputs. It fails with any of them, whatever the plugin says.
    std::vector<LaunchId> producers = {};
    std::vector<std::shared_ptr<Arrival>> arrivals = {};
    // Destroying one of these would block until the launch is finished.
    std::vector<pjrt::BufferPtr> donated = {};
  };

  const Launch& at(LaunchId id) const { return in_flight_[id.value - oldest().value]; }
  int64_t running_count() const { return latest_.value - last_done_.value; }
  const Launch& running(int64_t position) const { return at({last_done_.value + 1 + position}); }
  void gather_words(const Tape& tape, const compile::Program& program);
  void gather_arguments(const Tape& tape, Launch& launch);
  void call_plugin(const Tape& tape, const Dims& kept, Launch& launch);
  void retire(const Launch& launch);
  void update_ledger();

  DeviceResources& device_;
  FailureLog& failures_;
  Waits& waits_;
  std::deque<Launch> in_flight_;
  LaunchId latest_;
  // The last that has left the chip, though its status may not have arrived, and the bytes of the
  // later ones.
  LaunchId last_done_;
  int64_t running_bytes_ = 0;
  // The last launch that may have a new failure, and the last that may have inherited a known one.
  LaunchId last_checked_, last_tainted_;

  // These belong to the thread that is launching, and are kept between launches for their capacity.
  ScalarBuffers scalars_;
  std::vector<pjrt::BufferPtr> inputs_, outputs_;
  std::vector<PJRT_Buffer*> arguments_, results_;
  std::vector<int32_t> words_;
};

}  // namespace systole::execute

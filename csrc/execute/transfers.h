#pragma once

#include "execute/scheduler.h"

namespace systole::execute {

// Where a download goes. The owner is kept for as long as the device may write there.
struct HostMemory {
  void* data;
  std::shared_ptr<const void> owner = nullptr;
};

// Copies an array's elements to the host, without its padding.
class Download : public std::enable_shared_from_this<Download> {
 public:
  explicit Download(HostMemory destination) : destination_(std::move(destination)) {}

  // The array has its buffer, but need not be computed yet. With `waits_for_approval`, nothing that
  // may fail a check reaches the destination before `deliver` is called.
  pjrt::CompletionPtr start(Lock& lock, const Array& array, bool waits_for_approval);
  void deliver() const;

 private:
  HostMemory destination_;
  // Set if the elements go through `staged_`.
  padding::LayoutPtr padding_;
  std::vector<std::byte> staged_;
};

// A device's copies that may still be under way. They run beside its launches, and in no order
// among themselves. The device's lock guards it, and each method that takes a Lock may release it.
class Transfers {
 public:
  using Bytes = std::shared_ptr<const std::vector<std::byte>>;
  struct Pending {
    JobId job;
    ThreadId thread;
    pjrt::CompletionPtr done;
    // The user's memory that it reads or writes, if any.
    std::span<const std::byte> host;
    // One of these is set: for a copy to the device, and for one to the host. The second has no
    // buffer, and only says what became of the value.
    std::shared_ptr<Arrival> arrival;
    ArrayPtr source;
    // The other threads that have had its failure. It stays until its own thread has.
    std::vector<ThreadId> told = {};
  };
  using Filter = std::function<bool(const Pending&)>;

  Transfers(DeviceResources& device, JobQueue& queue, Scheduler& scheduler, LaunchQueue& launches,
            FailureLog& failures, Waits& waits)
      : device_(device),
        queue_(queue),
        scheduler_(scheduler),
        launches_(launches),
        failures_(failures),
        waits_(waits) {}

  // As pjrt::Client::upload, for a new array.
  void upload(Lock& lock, const ArrayPtr& array, const void* data,
              const std::shared_ptr<const void>& lender);
  // Gives a new array a buffer that another device holds.
  void copy(Lock& lock, const ArrayPtr& array, const pjrt::Buffer& buffer);
  // These two take their turn among the jobs. An upload is padded on the way.
  void queue_upload(const ArrayPtr& array, const Bytes& elements, const padding::LayoutPtr& layout);
  void queue_download(const ArrayPtr& array, HostMemory destination);
  // Fetches an upload, and sends it again with this padding. Returns false in a dry run.
  bool queue_round_trip(const ArrayPtr& array, const padding::LayoutPtr& layout);

  bool have_finished(const Filter& filter);
  // Raises, once in each thread, if one of them was to bring the host a value and has not.
  void finish(Lock& lock, const Filter& filter);
  // Keeps `token` until those up to that job have finished, as far as they have started.
  void hold_until_idle(JobId job, const std::shared_ptr<void>& token) const;

 private:
  pjrt::Upload retrying(Lock& lock, const std::function<pjrt::Upload()>& start);
  void arrive(const ArrayPtr& array, pjrt::Upload upload, JobId job, ThreadId thread,
              std::span<const std::byte> lent = {});
  void report(observe::Direction direction, int64_t bytes, observe::Time called,
              pjrt::CompletionPtr done, ArrayPtr array = nullptr) const;
  void add(Pending pending);
  bool has_finished(const Pending& pending) const;
  Failures failures_of(const Pending& pending);

  DeviceResources& device_;
  JobQueue& queue_;
  Scheduler& scheduler_;
  LaunchQueue& launches_;
  FailureLog& failures_;
  Waits& waits_;
  std::vector<Pending> pending_;
  size_t next_sweep_ = 0;
};

// An error of a download, with that place named.
Error in_download(const Error& error);

}  // namespace systole::execute

#pragma once

#include <thread>

#include "aten/device/pending_writes.h"
#include "distributed/regions.h"
#include "distributed/transport.h"

namespace systole::distributed {

using Tensors = std::vector<at::Tensor>;

// Where a collective's result goes, if this rank takes it.
struct Destination {
  Tensors outputs;
  // The result is on the input's device.
  std::function<void(const at::Tensor& result)> write;
};

// A collective that has been started.
class Operation final : public aten::PendingWrite {
 public:
  Operation(CollectiveCallPtr call, at::Tensor result, c10::Device device, Destination destination);

  // After this, later ops see the result. That waits only if it comes through the host.
  void deliver() override;
  // These two are about the collective itself, wherever it runs.
  bool finished() override;
  void wait(Duration timeout);

  const CollectiveCall& call() const { return *call_; }
  // Whether it is sure to overwrite some of the tensor, and has yet to.
  bool will_write(const at::Tensor& tensor);

 private:
  // One thread's turn at writing the result.
  struct Turn {
    std::thread::id thread = std::this_thread::get_id();
    Signal over;
  };

  // A fused collective may not have been launched yet.
  void launch();
  void deliver_earlier_receives() const;
  void write_once();

  const CollectiveCallPtr call_;
  const c10::Device device_;
  const bool through_host_;
  std::mutex mutex_;
  at::Tensor result_;
  Destination destination_;
  std::shared_ptr<Turn> turn_;
};
using OperationPtr = std::shared_ptr<Operation>;

// Call this before a collective reads a tensor: one that nobody has waited for may write it.
void deliver_writes_to(const at::Tensor& tensor);

// Numbers a group's collectives, and hands them to its transport.
class Group : public std::enable_shared_from_this<Group> {
 public:
  struct Request {
    // It must be the same on all ranks, as must the input's type.
    std::string name;
    Collective collective;
    at::Tensor input;
    Destination destination;
    // Negative for the group's.
    Duration timeout;
    // Whether the ops before and after it are the same on all ranks.
    bool symmetric = true;
  };

  Group(Membership membership, std::unique_ptr<Transport> transport, Duration timeout);

  // Call this before each collective, so that their results are written in order.
  void deliver_previous();
  OperationPtr start(Request request);
  // Between the members at these positions.
  OperationPtr transfer(int source, int destination, Request request);
  OperationPtr barrier(Duration timeout);
  // For a compiled graph: numbers so many collectives, and returns the call of the first.
  CollectiveCallPtr next_calls(const std::string& description, int64_t count);
  // Tells the other ranks too. Every later call raises the same.
  [[noreturn]] void fail(const std::string& message);
  // Waits for what is under way.
  void drain();

  const Membership& membership() const { return membership_; }
  std::optional<std::string> failure() const {
    return membership_.watchdog->failure(membership_.group);
  }
  World* world() const { return transport_->world(); }
  bool has_peers() const { return world() == nullptr || world()->has_peers(); }
  const ChannelPtr& channel() const { return all_.channel; }
  int64_t sequence_number() const { return all_.calls; }
  Duration timeout() const { return timeout_; }
  void set_timeout(Duration timeout);

 private:
  struct CallCounter {
    std::shared_ptr<const Channel> channel;
    int64_t calls = 0;
  };

  void raise_if_broken() const;
  CollectiveCallPtr next_call(CallCounter& counter, std::string description, Duration timeout);
  OperationPtr start(CallCounter& counter, Request request);
  OperationPtr capture(Request request);

  const Membership membership_;
  const std::unique_ptr<Transport> transport_;
  std::atomic<Duration> timeout_;
  std::mutex mutex_;
  CallCounter all_;
  std::map<std::pair<int, int>, CallCounter> pairs_;
  OperationPtr previous_;
};

// While this lives, the thread's ops are hidden from autograd, autocast and Python's modes.
class BareOps {
 public:
  BareOps();

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_;
};

}  // namespace systole::distributed

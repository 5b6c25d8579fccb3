#include "distributed/group.h"

#include <ATen/MemoryOverlap.h>
#include <c10/util/ScopeExit.h>

#include "aten/device/storage.h"
#include "distributed/graphs.h"
#include "trace/capture.h"

namespace systole::distributed {
namespace {

[[noreturn]] void raise(const std::string& message) { C10_THROW_ERROR(DistBackendError, message); }

std::string describe(const std::string& name, const at::Tensor& input) {
  return concat(name, " of ", c10::getDtypeNames(input.scalar_type()).first, input.sizes());
}

std::vector<OperationPtr> undelivered() {
  std::vector<OperationPtr> operations;
  for (const auto& write : aten::pending_writes()) {
    if (OperationPtr operation = std::dynamic_pointer_cast<Operation>(write))
      operations.push_back(std::move(operation));
  }
  return operations;
}

// Makes a finished call's result, which has just been uploaded, a failed value if any rank's was.
void mark_if_failed(const at::Tensor& result, const CollectiveCall& call) {
  if (call.failure_code == 0) return;
  aten::Recording recording(aten::owner_of(result));
  trace::Failures failures = call.input_failures;
  failures.push_back(
      recording.failures().receive(call.failure_code, call.arrival.description, call.thread));
  aten::array_of(recording, result)->errors = std::make_shared<trace::ErrorState>(
      trace::ErrorState{.settled = true, .failures = std::move(failures)});
}

}  // namespace

BareOps::BareOps()
    : excluded_(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
                c10::python_ks) {}

Operation::Operation(CollectiveCallPtr call, at::Tensor result, c10::Device device,
                     Destination destination)
    : call_(std::move(call)),
      device_(device),
      through_host_(!aten::on_tpu(result)),
      result_(std::move(result)),
      destination_(std::move(destination)) {}

void Operation::deliver() {
  if (through_host_) call_->done.wait();
  if (call_->done.is_set() && call_->error) {
    // Later synchronisations have nothing to do with it.
    aten::remove_pending_write(*this);
    raise(call_->error->what());
  }
  if (through_host_) deliver_earlier_receives();
  write_once();
}

// To wait for a message that has not been sent yet could be a deadlock.
void Operation::deliver_earlier_receives() const {
  if (call_->earlier_sends.empty()) return;
  for (const OperationPtr& other : undelivered()) {
    const Channel& channel = *other->call_->channel;
    if (channel.group != call_->channel->group || !channel.is_for_sends) continue;
    const auto last = call_->earlier_sends.find(channel.members[0]);
    if (last != call_->earlier_sends.end() && other->call_->arrival.sequence <= last->second)
      other->deliver();
  }
}

// Writing may wait for the device, or for the GIL, so it holds no lock. If it throws, as at Ctrl-C,
// the next caller tries again.
void Operation::write_once() {
  std::unique_lock lock(mutex_);
  while (const std::shared_ptr<Turn> turn = turn_) {
    // A signal's handler may come here in the middle of the write.
    if (turn->thread == std::this_thread::get_id()) return;
    lock.unlock();
    turn->over.wait();
    lock.lock();
  }
  // These two are released after the lock, since releasing a tensor may take the GIL.
  const Destination destination = destination_;
  const at::Tensor result = result_;
  turn_ = std::make_shared<Turn>();
  lock.unlock();
  bool written = false;
  const auto end_turn = c10::make_scope_exit([&] {
    const std::lock_guard relock(mutex_);
    if (written) {
      if (through_host_) aten::remove_pending_write(*this);
      destination_ = {};
      result_.reset();
    }
    std::exchange(turn_, nullptr)->over.set();
  });
  const BareOps bare;
  if (!destination.write) {
    written = true;
    return;
  }
  const at::Tensor value = result.to(device_);
  if (aten::on_tpu(value) && through_host_) mark_if_failed(value, *call_);
  try {
    destination.write(value);
  } catch (const c10::Error&) {
    // Debug mode raises a failed value as it is written, and would at each new try.
    written = call_->failure_code != 0;
    throw;
  }
  written = true;
}

bool Operation::will_write(const at::Tensor& tensor) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(destination_.outputs, [&](const at::Tensor& output) {
    const at::MemOverlapStatus overlap = at::get_overlap_status(output, tensor);
    return overlap == at::MemOverlapStatus::Full || overlap == at::MemOverlapStatus::Partial;
  });
}

void deliver_writes_to(const at::Tensor& tensor) {
  for (const OperationPtr& operation : undelivered()) {
    if (operation->will_write(tensor)) operation->deliver();
  }
}

void Operation::launch() {
  if (!through_host_ && !call_->done.is_set())
    aten::device_at(device_.index()).flush(trace::Cut::collective);
}

bool Operation::finished() {
  launch();
  if (call_->done.is_set() && !call_->error) deliver();
  return call_->done.is_set();
}

void Operation::wait(Duration timeout) {
  launch();
  for (const auto end = Clock::now() + timeout; timeout > Duration() && !call_->done.is_set();) {
    if (Clock::now() >= end) {
      raise(concat("tpu_dist: ", call_->arrival.description, ", collective #",
                   call_->arrival.sequence, " ", call_->channel->title,
                   ", timed out in wait() after ", format_seconds(timeout),
                   ". It is still under way"));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  call_->done.wait();
  deliver();
}

Group::Group(Membership membership, std::unique_ptr<Transport> transport, Duration timeout)
    : membership_(std::move(membership)),
      transport_(std::move(transport)),
      all_{std::make_shared<Channel>(Channel{membership_.group, membership_.group,
                                             "of group " + membership_.group, membership_.ranks})} {
  set_timeout(timeout);
}

void Group::set_timeout(Duration timeout) {
  timeout_ = timeout;
  membership_.watchdog->quicken_for(timeout);
}

void Group::raise_if_broken() const {
  if (const auto message = failure()) raise(*message);
}

CollectiveCallPtr Group::next_call(CallCounter& counter, std::string description,
                                   Duration timeout) {
  raise_if_broken();
  const std::lock_guard lock(mutex_);
  return std::make_shared<CollectiveCall>(
      counter.channel, Arrival{counter.channel->key, ++counter.calls, std::move(description)},
      timeout > Duration() ? timeout : timeout_.load());
}

CollectiveCallPtr Group::next_calls(const std::string& description, int64_t count) {
  const CollectiveCallPtr first = next_call(all_, description, {});
  const std::lock_guard lock(mutex_);
  all_.calls += count - 1;
  return first;
}

void Group::deliver_previous() {
  std::unique_lock lock(mutex_);
  const OperationPtr previous = std::exchange(previous_, nullptr);
  lock.unlock();
  if (previous) previous->deliver();
}

OperationPtr Group::capture(Request request) {
  require(trace::context.capture->takes_collectives && world() != nullptr && request.symmetric,
          request.name, " cannot be part of a program, because the ranks may differ there");
  const at::Tensor input = at::atleast_1d(request.input);
  const auto call = std::make_shared<CollectiveCall>(
      channel(), Arrival{.description = describe(request.name, input)}, timeout());
  call->done.set();
  const at::Tensor result =
      add_to_graph(*this, call->arrival.description, request.collective, input);
  auto operation =
      std::make_shared<Operation>(call, result, input.device(), std::move(request.destination));
  operation->deliver();
  return operation;
}

OperationPtr Group::start(Request request) {
  if (trace::context.capture != nullptr) return capture(std::move(request));
  const OperationPtr operation = start(all_, std::move(request));
  const std::lock_guard lock(mutex_);
  return previous_ = operation;
}

OperationPtr Group::transfer(int source, int destination, Request request) {
  std::unique_lock lock(mutex_);
  CallCounter& counter = pairs_[{source, destination}];
  if (!counter.channel) {
    const Dims ends = pick(membership_.ranks, {source, destination});
    const std::string route = concat("from rank ", ends[0], " to rank ", ends[1]);
    counter.channel = std::make_shared<Channel>(
        Channel{membership_.group, membership_.group + " " + route,
                route + " in group " + membership_.group, ends, /*is_for_sends=*/true});
  }
  lock.unlock();
  return start(counter, std::move(request));
}

OperationPtr Group::start(CallCounter& counter, Request request) {
  const c10::Device device = request.input.device();
  at::Tensor input = at::atleast_1d(request.input), result;
  std::optional<aten::OpScope> scope(std::in_place);
  const CollectiveCallPtr call = next_call(counter, describe(request.name, input), request.timeout);
  const int64_t ranks = std::ssize(counter.channel->members);
  Destination destination = std::move(request.destination);
  const bool fuse = request.symmetric && in_spmd_region(device);
  call->takes_result = destination.write != nullptr;
  if (call->takes_result && !request.symmetric) {
    destination.write = [write = std::move(destination.write), device](const at::Tensor& value) {
      const RegionPause pause(device);
      write(value);
    };
  }
  call->thread = trace::context.thread;
  try {
    if (ranks > 1 && input.numel() > 0) {
      result = transport_->start(call, request.collective, input, fuse);
    } else {
      result = ranks == 1
                   ? input.clone()
                   : input.new_empty(request.collective.result_dims(input.sizes().vec(), ranks));
      // A rank with nothing to send must not pass one that expects something.
      ranks == 1 ? call->done.set() : transport_->barrier(call);
    }
  } catch (const std::exception& error) {
    raise_if_broken();
    // The others would wait for this call in vain.
    const auto* known = dynamic_cast<const c10::Error*>(&error);
    membership_.watchdog->fail(
        membership_.group,
        concat("tpu_dist: ", call->arrival.description, " could not start: ",
               known != nullptr ? known->what_without_backtrace() : error.what()));
    throw;
  }
  // In Debug mode this raises a failed value, which is no reason to fail the group.
  if (aten::on_tpu(result)) scope->finish(aten::device_at(device.index()));
  scope.reset();
  auto operation = std::make_shared<Operation>(call, result, device, std::move(destination));
  if (result.device() == device) {
    operation->deliver();
  } else if (call->takes_result) {
    aten::add_pending_write(device.index(), operation);
  }
  return operation;
}

OperationPtr Group::barrier(Duration timeout) {
  raise_if_broken();
  deliver_previous();
  // As on CUDA, the rank arrives once its device is idle.
  if (execute::Runtime::if_open() != nullptr) aten::device_at(-1).finish(trace::Cut::collective);
  const CollectiveCallPtr call = next_call(all_, "barrier", timeout);
  membership_.ranks.size() == 1 ? call->done.set() : transport_->barrier(call);
  return std::make_shared<Operation>(call, at::Tensor(), at::kCPU, Destination());
}

void Group::drain() {
  membership_.watchdog->drain(membership_.group);
  for (const OperationPtr& operation : undelivered()) {
    if (operation->call().channel->group != membership_.group) continue;
    failure() ? aten::remove_pending_write(*operation) : operation->deliver();
  }
}

void Group::fail(const std::string& message) {
  membership_.watchdog->fail(membership_.group, message);
  raise(message);
}

}  // namespace systole::distributed

// Collectives as nodes of the device's tapes.
#include "aten/device/storage.h"
#include "distributed/meeting.h"
#include "distributed/transport.h"
#include "trace/relay.h"

namespace systole::distributed {
namespace {

using Kind = Collective::Kind;
using Scope = trace::Rendezvous::Scope;

class OnDevice final : public Transport {
 public:
  OnDevice(Membership membership, std::shared_ptr<World> world, std::unique_ptr<Transport> host)
      : membership_(std::move(membership)), world_(std::move(world)), host_(std::move(host)) {}

  World* world() const override { return world_.get(); }

  void barrier(const CollectiveCallPtr& call) override {
    world_->has_peers() ? membership_.watchdog->roll_call(call, false) : call->done.set();
  }

  at::Tensor start(const CollectiveCallPtr& call, const Collective& collective,
                   const at::Tensor& input, bool fuse) override {
    // A chip runs its programs in one order, so a send that was one would hold up all later work.
    if (collective.kind == Kind::transfer || input.is_cpu())
      return host_->start(call, collective, input, fuse);
    execute::Device& device = aten::owner_of(input);
    check_chip(device);
    const int64_t ranks = std::ssize(call->channel->members);
    const Type type{aten::storage_dtype(input.scalar_type()), input.sizes().vec()};
    const at::Tensor result = at::empty(collective.result_dims(type.dims, ranks), input.options());
    trace::ArrayPtr& array = aten::Place(result).allocation.array;
    // Without peers, a broadcast gives this rank its own value.
    const bool gives = collective.needs_input_of(membership_.position) || !world_->has_peers();
    const trace::Role role{membership_.world_rank(), gives, call->takes_result};
    const auto new_meeting = [&](Scope scope) {
      return std::make_shared<Meeting>(scope, membership_.watchdog, device);
    };

    while (fuse && aten::settings().mode == trace::Mode::fused) {
      aten::Recording recording(device);
      trace::Tape& tape = recording.tape();
      const auto meeting = tape.rendezvous() ? std::static_pointer_cast<Meeting>(tape.rendezvous())
                                             : new_meeting(Scope::region);
      const std::optional<int64_t> slot = meeting->slot_for(call->channel, *world_);
      if (!slot) {
        recording.flush(trace::Cut::collective);
        continue;
      }
      const trace::Slot operand = aten::read(recording, input);
      array = tape.array(recording.record(op_of(collective), lower(collective, type, *slot, ranks),
                                          {&operand, 1}, role.words()));
      meeting->add({call});
      tape.set_rendezvous(meeting);
      return result;
    }
    const auto meeting = new_meeting(Scope::collective);
    meeting->slot_for(call->channel, *world_);
    meeting->add({call});
    array = device.run_alone(op_of(collective), lower(collective, type, /*slot=*/0, ranks),
                             value_of(input), role.words(), meeting, aten::settings().tape);
    return result;
  }

 private:
  void check_chip(execute::Device& device) {
    if (handle_ == device.handle() || !world_->has_peers()) return;
    require(device.chip().id == world_->chip(membership_.world_rank()).id,
            "tpu_dist: a rank uses the device that it had at init_process_group(), but got tpu:",
            device.index(), ". Call set_device() before that");
    handle_ = device.handle();
  }

  const Membership membership_;
  const std::shared_ptr<World> world_;
  const std::unique_ptr<Transport> host_;
  // Of the device that has passed the check.
  std::atomic<PJRT_Device*> handle_ = nullptr;
};

class Absent final : public Transport {
 public:
  at::Tensor start(const CollectiveCallPtr& call, const Collective& collective,
                   const at::Tensor& input, bool /*fuse*/) override {
    barrier(call);
    if (!input.is_cpu()) {
      // A real send would need its value now.
      const trace::ArrayPtr sent = value_of(input);
      aten::owner_of(input).flush(trace::Cut::collective);
      return input;
    }
    const int64_t ranks = std::ssize(call->channel->members);
    if (collective.kind == Kind::all_gather)
      return input.repeat(with(Dims(input.dim(), 1), 0, ranks));
    const at::Tensor part =
        input.narrow(0, 0, collective.result_dims(input.sizes().vec(), ranks)[0]);
    return collective.sums() ? part * ranks : part.clone();
  }

  void barrier(const CollectiveCallPtr& call) override { call->done.set(); }
};

}  // namespace

trace::ArrayPtr value_of(const at::Tensor& tensor) {
  aten::Recording recording(aten::owner_of(tensor));
  return recording.tape().array(aten::read(recording, tensor));
}

std::unique_ptr<Transport> xla_transport(const Membership& membership, std::shared_ptr<World> world,
                                         std::unique_ptr<Transport> host) {
  return std::make_unique<OnDevice>(membership, std::move(world), std::move(host));
}

std::unique_ptr<Transport> absent_transport() { return std::make_unique<Absent>(); }

}  // namespace systole::distributed

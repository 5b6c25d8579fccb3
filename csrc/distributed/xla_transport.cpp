// Collectives as nodes of the device's tapes.
#include <thread>
#include <unordered_set>

#include "aten/device/storage.h"
#include "distributed/transport.h"
#include "trace/relay.h"

namespace systole::distributed {
namespace {

using Kind = Collective::Kind;
using Chips = std::vector<pjrt::Chip>;

constexpr size_t kMostAgreedPrograms = 1 << 16;

const trace::Op& op_of(Kind kind) {
  static const auto& ops =
      *new std::array{trace::Op("c10d::all_reduce"),     trace::Op("c10d::all_gather"),
                      trace::Op("c10d::reduce_scatter"), trace::Op("c10d::all_to_all"),
                      trace::Op("c10d::broadcast"),      trace::Op("c10d::send/recv")};
  return ops[static_cast<size_t>(kind)];
}

// libtpu may abort on a group with an id as high as its program's number of replicas. So the other
// chips follow the members, in groups of their own, though only the members launch the program.
Dims with_rest_of_slice(const Dims& ids, int64_t world_size) {
  const int64_t count = std::ssize(ids), replicas = world_size - world_size % count;
  const int64_t highest = std::ranges::max(ids);
  return highest < count || highest >= replicas ? ids : join(ids, drop(range(replicas), ids));
}

// On a thread, because failing a group takes the device's lock.
void fail_group(const std::shared_ptr<Watchdog>& watchdog, const std::string& group,
                const Error& cause) {
  std::thread([watchdog, group, message = std::string(cause.what())] {
    watchdog->fail(group, message);
  }).detach();
}

// The chips of one channel.
struct ChipSet : trace::ReplicaGroup {
  using ReplicaGroup::ReplicaGroup;
  int64_t replica_count = 0;
  // The programs that they have all been seen to run.
  std::unordered_set<uint64_t> agreed;
};

// A launch cannot be called off. So a fused program, and a lone collective the first time, waits
// until all ranks have come with the same. The rest go ahead, and only the watchdog follows them.
class CollectiveLaunch final : public trace::Rendezvous,
                               public std::enable_shared_from_this<CollectiveLaunch> {
 public:
  CollectiveLaunch(const std::shared_ptr<ChipSet>& chip_set, std::shared_ptr<Watchdog> watchdog,
                   execute::Device& device)
      : Rendezvous(chip_set),
        chip_set_(*chip_set),
        watchdog_(std::move(watchdog)),
        device_(device) {}

  std::vector<CollectiveCallPtr> calls;
  bool fused = false;

  void announce(uint64_t fingerprint) override {
    if (std::exchange(announced_, true)) return;
    for (const CollectiveCallPtr& call : calls) call->arrival.fingerprint = fingerprint;
    const CollectiveCall& first = *calls.front();
    launch_id = static_cast<int>(first.arrival.hash() % INT32_MAX) + 1;
    if (chip_set_.agreed.size() >= kMostAgreedPrograms) chip_set_.agreed.clear();
    if (chip_set_.absent || !(fused || chip_set_.agreed.insert(fingerprint).second)) {
      if (const auto failure = watchdog_->failure(first.channel->group))
        error = Error(ErrorKind::runtime, *failure);
      return agreed.set();
    }
    const auto rendezvous =
        std::make_shared<CollectiveCall>(first.channel, first.arrival, first.timeout);
    rendezvous->on_done = [self = shared_from_this()](const std::optional<Error>& outcome) {
      self->error = outcome;
      self->agreed.set();
    };
    watchdog_->roll_call(rendezvous, /*is_rendezvous=*/true);
  }

  void launched(const pjrt::CompletionPtr& done) override {
    for (const CollectiveCallPtr& call : calls) watchdog_->watch(call, device_);
    done->on_set([done, watchdog = watchdog_, calls = calls] {
      // The other ranks may still be waiting in it.
      if (done->error) return fail_group(watchdog, calls.front()->channel->group, *done->error);
      for (const CollectiveCallPtr& call : calls) watchdog->finish(call);
    });
  }

  void abandon(const Error& cause) override {
    const std::string& group = calls.front()->channel->group;
    // No rank launches a fused program before the roll call, so all can still drop it. Its results
    // then fail, and the group goes on.
    const bool withdraws = fused && !announced_;
    if (withdraws) watchdog_->withdraw(*calls.front(), cause);
    if (withdraws || (agreed.is_set() && error && !watchdog_->failure(group))) {
      for (const CollectiveCallPtr& call : calls) call->done.set();
      return;
    }
    fail_group(watchdog_, group, cause);
    for (const CollectiveCallPtr& call : calls) {
      call->error = cause;
      call->done.set();
    }
  }

 private:
  ChipSet& chip_set_;
  const std::shared_ptr<Watchdog> watchdog_;
  execute::Device& device_;
  bool announced_ = false;
};

class OnDevice : public Transport {
 public:
  explicit OnDevice(Membership membership) : membership_(std::move(membership)) {}

  at::Tensor start(const CollectiveCallPtr& call, const Collective& collective,
                   const at::Tensor& input, bool fuse) override {
    execute::Device& device = aten::owner_of(input);
    const std::shared_ptr<ChipSet> chip_set = chip_set_for(*call, device);
    const int64_t ranks = std::ssize(call->channel->members);
    const Type type{aten::storage_dtype(input.scalar_type()), input.sizes().vec()};
    const hlo::FragmentPtr fragment = lower(collective, type, ranks, chip_set->replica_count);
    const at::Tensor result = at::empty(fragment->results[0]->dims, input.options());
    trace::ArrayPtr& array = aten::Place(result).allocation.array;
    const trace::Role role{membership_.world_rank(),
                           collective.needs_input_of(membership_.position_in(*call->channel)),
                           call->takes_result};
    const auto join = [&](std::shared_ptr<CollectiveLaunch> launch) {
      if (!launch)
        launch = std::make_shared<CollectiveLaunch>(chip_set, membership_.watchdog, device);
      launch->calls.push_back(call);
      if (chip_set->absent) launch->stand_ins[fragment.get()] = stand_in(collective, type, ranks);
      return launch;
    };

    while (fuse && aten::settings().mode == trace::Mode::fused && !array) {
      if (aten::Recording recording(device);
          !recording.tape().rendezvous() || recording.tape().rendezvous()->replicas == chip_set) {
        trace::Tape& tape = recording.tape();
        const trace::Slot operand = aten::read(recording, input);
        array = tape.array(
            recording.record(op_of(collective.kind), fragment, {&operand, 1}, role.words()));
        const auto launch = join(std::static_pointer_cast<CollectiveLaunch>(tape.rendezvous()));
        launch->fused = true;
        tape.set_rendezvous(launch);
      }
      // A program has one replica group.
      if (!array) device.flush(trace::Cut::collective);
    }
    if (!array)
      array = device.run_alone(op_of(collective.kind), fragment, array_of(device, input),
                               role.words(), join(nullptr), aten::settings().tape);
    return result;
  }

 protected:
  // By member of the call's channel.
  virtual Dims chips_for(const CollectiveCall& call, execute::Device& device) = 0;

  const Membership membership_;

 private:
  static trace::ArrayPtr array_of(execute::Device& device, const at::Tensor& tensor) {
    aten::Recording recording(device);
    return recording.tape().array(aten::read(recording, tensor));
  }

  std::shared_ptr<ChipSet> chip_set_for(const CollectiveCall& call, execute::Device& device) {
    std::unique_lock lock(mutex_);
    if (chip_ == nullptr) chip_ = device.handle();
    require(chip_ == device.handle(),
            "tpu_dist: a rank uses one device in a group, but got tpu:", device.index(),
            " after another");
    if (const auto found = chip_sets_.find(call.channel->key); found != chip_sets_.end())
      return found->second;
    lock.unlock();
    std::string list;
    Dims ids = chips_for(call, device);
    if (!call.channel->is_for_sends())
      ids = with_rest_of_slice(ids, membership_.watchdog->world_size());
    for (int64_t id : ids) list += concat(list.empty() ? "" : ",", id);
    const auto chip_set = std::make_shared<ChipSet>(list, !has_peers());
    chip_set->replica_count = std::ssize(ids);
    lock.lock();
    return chip_sets_[call.channel->key] = chip_set;
  }

  std::mutex mutex_;
  PJRT_Device* chip_ = nullptr;
  std::map<std::string, std::shared_ptr<ChipSet>> chip_sets_;
};

class Xla final : public OnDevice {
 public:
  Xla(const Membership& membership, std::unique_ptr<KeyValueStore> store)
      : OnDevice(membership), store_(std::move(store)) {}

  void barrier(const CollectiveCallPtr& call) override {
    membership_.watchdog->roll_call(call, false);
  }

 private:
  // Only now, so that a group which never carries a tpu tensor opens no chip.
  Dims chips_for(const CollectiveCall& call, execute::Device& device) override {
    store_->set(concat("chip/", membership_.world_rank()), concat(device.chip().id));
    const auto rendezvous =
        std::make_shared<CollectiveCall>(call.channel, call.arrival, call.timeout);
    membership_.watchdog->roll_call(rendezvous, /*is_rendezvous=*/true);
    rendezvous->wait();

    const Dims& members = call.channel->members;
    std::vector<std::string> keys;
    for (int64_t rank : members) keys.push_back(concat("chip/", rank));
    Dims chips;
    for (const std::string& id : store_->get(keys)) {
      const size_t first = std::ranges::find(chips, std::stoll(id)) - chips.begin();
      require(first == chips.size(), "tpu_dist: ranks ", members[first], " and ",
              members[chips.size()], " both use the chip with id ", id,
              ". Each needs its own: launch with torchrun, one process a chip");
      chips.push_back(std::stoll(id));
    }
    return chips;
  }

  std::unique_ptr<KeyValueStore> store_;
};

class Absent final : public OnDevice {
 public:
  Absent(const Membership& membership, Chips chips)
      : OnDevice(membership), chips_(std::move(chips)) {}

  bool has_peers() const override { return false; }

  at::Tensor start(const CollectiveCallPtr& call, const Collective& collective,
                   const at::Tensor& input, bool fuse) override {
    if (!input.is_cpu()) return OnDevice::start(call, collective, input, fuse);
    barrier(call);
    const int64_t ranks = std::ssize(call->channel->members);
    if (collective.kind == Kind::all_gather)
      return input.repeat(with(Dims(input.dim(), 1), 0, ranks));
    const at::Tensor part =
        input.narrow(0, 0, collective.result_dims(input.sizes().vec(), ranks)[0]);
    return collective.sums() ? part * ranks : part.clone();
  }

  void barrier(const CollectiveCallPtr& call) override { call->done.set(); }

 private:
  Dims chips_for(const CollectiveCall& call, execute::Device& /*device*/) override {
    Dims chips;
    for (int64_t rank : call.channel->members) chips.push_back(chips_.at(rank).id);
    return chips;
  }

  const Chips chips_;
};

}  // namespace

std::unique_ptr<Transport> xla_transport(const Membership& membership,
                                         std::unique_ptr<KeyValueStore> store) {
  return std::make_unique<Xla>(membership, std::move(store));
}

std::unique_ptr<Transport> absent_transport(const Membership& membership, Chips chips) {
  return std::make_unique<Absent>(membership, std::move(chips));
}

}  // namespace systole::distributed

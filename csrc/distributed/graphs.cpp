// Collectives inside compiled graphs. The user has promised nothing, so the ranks compare each new
// graph before any of them runs it.
#include "distributed/graphs.h"

#include "aten/device/storage.h"
#include "distributed/meeting.h"
#include "trace/capture.h"

namespace systole::distributed {
namespace {

class CapturedCollectives final : public trace::GraphCollectives {
 public:
  CapturedCollectives(const Group& group, execute::Device& device)
      : membership_(group.membership()), device_(device) {}

  // Returns the group's slot.
  int64_t add(Group& group, const std::string& description) {
    const int64_t slot = std::ranges::find(channels_, group.channel()) - channels_.begin();
    if (slot == std::ssize(channels_)) {
      channels_.push_back(group.channel());
      uses_.push_back({group.weak_from_this(), description});
      chip_set_ = group.world()->chip_set(channels_);
      require(chip_set_ != nullptr, description,
              " cannot be part of a program, because its group and an earlier one form no mesh");
    }
    ++uses_[slot].count;
    return slot;
  }

  int64_t world_rank() const override { return membership_.world_rank(); }

  trace::RendezvousPtr start(uint64_t fingerprint) override {
    Lock lock(chip_set_->mutex);
    const auto agreed = chip_set_->graphs.find(fingerprint);
    if (agreed == chip_set_->graphs.end()) return nullptr;
    const auto meeting =
        std::make_shared<Meeting>(Meeting::Scope::graph, membership_.watchdog, device_);
    meeting->set_graph(chip_set_, fingerprint, agreed->second);
    lock.unlock();
    std::vector<CollectiveCallPtr> calls;
    for (const Use& use : uses_) calls.push_back(use.live()->next_calls(use.first, use.count));
    meeting->add(std::move(calls));
    return meeting;
  }

  // It asks one group after the other, at the call that it would otherwise make there. A rank that
  // runs something else is then seen to be at that call, and not waited for in vain.
  bool agree_on(uint64_t fingerprint) override {
    if (!chip_set_->absent) {
      if (membership_.watchdog->has_seen_graphs_differ()) return false;
      const uint64_t proposal = KeyHash()(CacheKey::of(fingerprint, chip_set_->hash).view()) | 1;
      for (const Use& use : uses_) {
        const std::shared_ptr<Group> group = use.live();
        if (!is_accepted(group->channel(), group->sequence_number() + 1, use, proposal))
          return false;
      }
      if (chip_set_->everyone &&
          !is_accepted(chip_set_->everyone, next_meeting(), uses_[0], proposal))
        return false;
    }
    const Lock lock(chip_set_->mutex);
    chip_set_->graphs.emplace(fingerprint, false);
    return true;
  }

 private:
  struct Use {
    std::shared_ptr<Group> live() const {
      std::shared_ptr<Group> alive = group.lock();
      require(alive != nullptr, "tpu_dist: the process group has been destroyed");
      return alive;
    }

    std::weak_ptr<Group> group;
    // The description of its first collective, and how many it has.
    std::string first;
    int64_t count = 0;
  };

  int64_t next_meeting() const {
    const Lock lock(chip_set_->mutex);
    return chip_set_->meetings + 1;
  }

  bool is_accepted(const ChannelPtr& channel, int64_t sequence, const Use& use,
                   uint64_t proposal) const {
    const auto call = std::make_shared<CollectiveCall>(
        channel, Arrival{channel->key, sequence, use.first, /*fingerprint=*/0, proposal},
        use.live()->timeout());
    membership_.watchdog->roll_call(call, /*is_rendezvous=*/true);
    call->wait();
    return !call->is_declined;
  }

  const Membership membership_;
  execute::Device& device_;
  // These two go by slot.
  std::vector<ChannelPtr> channels_;
  std::vector<Use> uses_;
  ChipSetPtr chip_set_;
};

}  // namespace

at::Tensor add_to_graph(Group& group, const std::string& description, const Collective& collective,
                        const at::Tensor& input) {
  const Membership& membership = group.membership();
  const int64_t ranks = std::ssize(membership.ranks);
  if (ranks == 1) return input.clone();
  at::Tensor result = input.new_empty(collective.result_dims(input.sizes().vec(), ranks));
  if (input.numel() == 0) return result;
  execute::Device& device = aten::owner_of(input);
  auto& collectives = trace::context.capture->collectives;
  if (!collectives) collectives = std::make_shared<CapturedCollectives>(group, device);
  const int64_t slot = static_cast<CapturedCollectives&>(*collectives).add(group, description);
  const hlo::FragmentPtr fragment = lower_without_relay(
      collective, {aten::storage_dtype(input.scalar_type()), input.sizes().vec()}, slot, ranks);
  const int32_t gives =
      collective.needs_input_of(membership.position) || !group.has_peers() ? 1 : 0;
  aten::Recording recording(device);
  const trace::Slot operand = aten::read(recording, input);
  aten::Place(result).allocation.array = recording.tape().array(
      recording.record(op_of(collective), fragment, {&operand, 1}, {&gives, fragment->word_count}));
  return result;
}

}  // namespace systole::distributed

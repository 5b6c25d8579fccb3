#include "distributed/meeting.h"

namespace systole::distributed {
namespace {

constexpr size_t kMostProgramsRemembered = 1 << 16;
// Leaves room for the later launches of a cut.
constexpr uint64_t kFirstLaunchIds = 1 << 30;

bool is_new(ChipSet& chip_set, uint64_t fingerprint) {
  const Lock lock(chip_set.mutex);
  if (chip_set.seen.size() >= kMostProgramsRemembered) chip_set.seen.clear();
  return chip_set.seen.insert(fingerprint).second;
}

}  // namespace

std::optional<int64_t> Meeting::slot_for(const ChannelPtr& group, World& world) {
  const auto found = std::ranges::find(groups_, group);
  if (found != groups_.end()) return found - groups_.begin();
  groups_.push_back(group);
  if (ChipSetPtr wider = world.chip_set(groups_)) {
    chips = chip_set_ = std::move(wider);
    return std::ssize(groups_) - 1;
  }
  groups_.pop_back();
  return std::nullopt;
}

void Meeting::set_graph(ChipSetPtr chip_set, uint64_t fingerprint, bool has_run) {
  chips = chip_set_ = std::move(chip_set);
  if (!has_run) first_run_of_ = fingerprint;
}

// Sibling groups have names and counts of their own, so their ranks meet on a channel of them all.
CollectiveCallPtr Meeting::next_roll_call(uint64_t fingerprint) const {
  const CollectiveCall& first = *unlaunched_.front()[0];
  Arrival arrival = first.arrival;
  arrival.fingerprint = fingerprint;
  const ChannelPtr& everyone = chip_set_->everyone;
  if (everyone) {
    const Lock lock(chip_set_->mutex);
    arrival.channel = everyone->key;
    arrival.sequence = ++chip_set_->meetings;
  }
  return std::make_shared<CollectiveCall>(everyone ? everyone : first.channel, arrival,
                                          first.timeout);
}

void Meeting::announce(uint64_t fingerprint) {
  for (const auto& calls : unlaunched_) {
    for (const CollectiveCallPtr& call : calls) {
      call->arrival.fingerprint = fingerprint;
      if (const auto failure = watchdog_->failure(call->channel->group))
        error = Error(ErrorKind::runtime, *failure);
    }
  }
  const CollectiveCallPtr roll_call = next_roll_call(fingerprint);
  launch_id = static_cast<int>(roll_call->arrival.hash() % kFirstLaunchIds) + 1;
  const bool waits = scope == Scope::collective ? is_new(*chip_set_, fingerprint) : is_awaited();
  if (error || chips->absent || !waits) return agreed.set();
  roll_call->on_done = [self = shared_from_this(),
                        group = roll_call->channel->group](const std::optional<Error>& outcome) {
    self->error = outcome;
    self->is_withdrawn_ = outcome && !self->watchdog_->failure(group);
    self->agreed.set();
  };
  watchdog_->roll_call(roll_call, /*is_rendezvous=*/true);
}

void Meeting::launched(int64_t collectives, const pjrt::CompletionPtr& done) {
  ++launch_id;
  if (first_run_of_) {
    const Lock lock(chip_set_->mutex);
    chip_set_->graphs[*first_run_of_] = true;
  }
  std::vector<CollectiveCallPtr> calls;
  for (; collectives > 0; --collectives, unlaunched_.pop_front())
    std::ranges::copy(unlaunched_.front(), std::back_inserter(calls));
  for (const CollectiveCallPtr& call : calls) watchdog_->watch(call, device_);
  done->on_set([done, watchdog = watchdog_, calls = std::move(calls)] {
    for (const CollectiveCallPtr& call : calls) {
      // The other ranks may still be waiting in it.
      done->error ? watchdog->fail_soon(call->channel->group, *done->error)
                  : watchdog->finish(call);
    }
  });
}

void Meeting::abandon(const Error& cause) {
  if (unlaunched_.empty()) return;
  // No rank launches before the roll call, so all can still drop the programs. Their results then
  // fail, and the groups go on.
  if (!is_announced && is_awaited()) {
    watchdog_->withdraw(*next_roll_call(0), cause);
    is_withdrawn_ = true;
  }
  for (const auto& calls : std::exchange(unlaunched_, {})) {
    for (const CollectiveCallPtr& call : calls) {
      if (!is_withdrawn_) {
        watchdog_->fail_soon(call->channel->group, cause);
        call->error = cause;
      }
      call->done.set();
    }
  }
  // For the cut's later programs.
  is_announced = true;
  error = cause;
  agreed.set();
}

trace::RendezvousPtr Meeting::split_off(int64_t collectives) {
  const auto rest = std::make_shared<Meeting>(scope, watchdog_, device_);
  rest->groups_ = groups_;
  rest->chips = rest->chip_set_ = chip_set_;
  for (; collectives > 0; --collectives, unlaunched_.pop_back())
    rest->unlaunched_.push_front(std::move(unlaunched_.back()));
  return rest;
}

}  // namespace systole::distributed

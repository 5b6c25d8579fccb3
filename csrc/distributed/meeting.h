#pragma once

#include <deque>

#include "distributed/watchdog.h"
#include "distributed/world.h"

namespace systole::distributed {

// The rendezvous of one cut. A launch cannot be called off. So a region's programs, and any other
// the first time, wait until all ranks have come with the same. The rest go ahead, and only the
// watchdog follows them.
class Meeting final : public trace::Rendezvous, public std::enable_shared_from_this<Meeting> {
 public:
  Meeting(Scope scope, std::shared_ptr<Watchdog> watchdog, execute::Device& device)
      : Rendezvous(scope, nullptr), watchdog_(std::move(watchdog)), device_(device) {}

  // The group's slot, or nothing if it cannot share a program with those that have one.
  std::optional<int64_t> slot_for(const ChannelPtr& group, World& world);
  // For a compiled graph, whose groups have their slots already.
  void set_graph(ChipSetPtr chip_set, uint64_t fingerprint, bool has_run);
  // For each collective on the tape, in order. A graph's stands for a call in each of its groups.
  void add(std::vector<CollectiveCallPtr> calls) { unlaunched_.push_back(std::move(calls)); }

  void announce(uint64_t fingerprint) override;
  void launched(int64_t collectives, const pjrt::CompletionPtr& done) override;
  void abandon(const Error& cause) override;
  trace::RendezvousPtr split_off(int64_t collectives) override;

 private:
  // Whether the other ranks are sure to wait for a roll call, even if this one has no program.
  bool is_awaited() const { return scope == Scope::region || first_run_of_; }
  CollectiveCallPtr next_roll_call(uint64_t fingerprint) const;

  const std::shared_ptr<Watchdog> watchdog_;
  execute::Device& device_;
  std::vector<ChannelPtr> groups_;
  ChipSetPtr chip_set_;
  std::deque<std::vector<CollectiveCallPtr>> unlaunched_;
  // The fingerprint of a graph that has never been launched.
  std::optional<uint64_t> first_run_of_;
  // Whether all ranks drop the programs, because one of them cannot run its own.
  bool is_withdrawn_ = false;
};

}  // namespace systole::distributed

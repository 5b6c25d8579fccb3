#include "distributed/world.h"

#include <set>

#include "base/cache_key.h"

namespace systole::distributed {
namespace {

std::string joined(const Dims& numbers, const char* separator) {
  std::string text;
  for (int64_t number : numbers) text += concat(text.empty() ? "" : separator, number);
  return text;
}

std::string shape_of(const World::Chips& chips) {
  Dims sides(chips.begin()->second.coordinates.size());
  for (const auto& [rank, chip] : chips) {
    for (size_t axis = 0; axis < sides.size(); ++axis)
      sides[axis] = std::max(sides[axis], chip.coordinates.at(axis) + 1);
  }
  return concat(chips.size(), " devices in ", joined(sides, "x"));
}

}  // namespace

World::World(Chips chips, bool has_peers, pjrt::Options overlap_options)
    : chips_(std::move(chips)),
      has_peers_(has_peers),
      overlap_options_(std::move(overlap_options)) {
  std::unordered_map<int, int64_t> ranks;
  for (const auto& [rank, chip] : chips_) {
    const auto [first, is_new] = ranks.emplace(chip.id, rank);
    require(is_new, "tpu_dist: ranks ", first->second, " and ", rank, " both use the chip with id ",
            first->first, ". Each needs its own: launch with torchrun, one process a chip");
  }
}

void World::note_group(const std::string& name, const Dims& ranks) {
  const Lock lock(mutex_);
  const auto is_taken = [&](int64_t rank) { return latest_->group_of.contains(rank); };
  if (!latest_ || latest_->groups[0].size() != ranks.size() || std::ranges::any_of(ranks, is_taken))
    latest_ = std::make_shared<Siblings>(name);
  for (int64_t rank : ranks) latest_->group_of[rank] = latest_->groups.size();
  latest_->groups.push_back(ranks);
  siblings_[name] = latest_;
}

ChipSetPtr World::chip_set(const std::vector<ChannelPtr>& groups) {
  std::vector<std::string> names;
  for (const ChannelPtr& group : groups) names.push_back(group->group);
  const Lock lock(mutex_);
  ChipSetPtr& known = chip_sets_[names];
  if (!known) known = make_chip_set(groups);
  return known;
}

ChipSetPtr World::make_chip_set(const std::vector<ChannelPtr>& groups) const {
  Dims ranks = groups[0]->members;
  if (groups.size() == 1) return assign(ranks, {range(std::ssize(ranks))});
  std::vector<const Siblings*> by_slot;
  std::string names;
  for (const ChannelPtr& group : groups) {
    if (!siblings_.contains(group->group)) return nullptr;
    by_slot.push_back(siblings_.at(group->group).get());
    names += concat(names.empty() ? "" : ", ", by_slot.back()->first_name);
  }
  // By slot: the siblings that take part.
  std::vector<std::set<size_t>> taking_part(groups.size());
  std::set<int64_t> all(ranks.begin(), ranks.end());
  for (size_t next = 0; next < ranks.size(); ++next) {
    for (size_t slot = 0; slot < groups.size(); ++slot) {
      const auto found = by_slot[slot]->group_of.find(ranks[next]);
      if (found == by_slot[slot]->group_of.end()) return nullptr;
      if (!taking_part[slot].insert(found->second).second) continue;
      for (int64_t rank : by_slot[slot]->groups[found->second]) {
        if (all.insert(rank).second) ranks.push_back(rank);
      }
    }
  }
  std::ranges::sort(ranks);
  std::vector<Dims> members(groups.size());
  for (size_t slot = 0; slot < groups.size(); ++slot) {
    for (size_t index : taking_part[slot]) {
      for (int64_t rank : by_slot[slot]->groups[index])
        members[slot].push_back(std::ranges::lower_bound(ranks, rank) - ranks.begin());
    }
  }
  const ChipSetPtr set = assign(ranks, std::move(members));
  const std::string key = concat(names, " and their siblings from rank ", ranks[0]);
  set->everyone = std::make_shared<Channel>(groups[0]->group, key, "of groups " + key, ranks);
  return set;
}

ChipSetPtr World::assign(const Dims& ranks, std::vector<Dims> members) const {
  Dims ids;
  for (int64_t rank : ranks) ids.push_back(chip(rank).id);
  const std::string shape = shape_of(chips_);
  auto key = CacheKey::of(has_peers_, std::hash<std::string>()(shape), ids.size(), ids);
  for (const Dims& places : members) key.add(places);
  const auto set = std::make_shared<ChipSet>();
  set->options = {{pjrt::kChips, joined(ids, ",")}, {pjrt::kSliceShape, shape}};
  set->overlap_options = overlap_options_;
  set->members = std::move(members);
  set->absent = !has_peers_;
  set->hash = static_cast<int64_t>(KeyHash()(key.view()));
  return set;
}

}  // namespace systole::distributed

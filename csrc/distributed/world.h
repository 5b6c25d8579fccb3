#pragma once

#include <unordered_map>
#include <unordered_set>

#include "distributed/status.h"
#include "pjrt/client.h"
#include "trace/rendezvous.h"

namespace systole::distributed {

// The chips of a program with collectives, and what their ranks have agreed on.
struct ChipSet : trace::ChipAssignment {
  // Of all those ranks. Null if they are one process group.
  ChannelPtr everyone;

  // Guards the rest.
  std::mutex mutex;
  // How often all have met on that channel.
  int64_t meetings = 0;
  // The programs of single collectives that they have all been seen to run.
  std::unordered_set<uint64_t> seen;
  // The compiled graphs that they have agreed on, and whether each has been launched.
  std::unordered_map<uint64_t, bool> graphs;
};
using ChipSetPtr = std::shared_ptr<ChipSet>;

// What a rank knows of all the ranks' chips and process groups.
class World {
 public:
  // By rank.
  using Chips = std::map<int64_t, pjrt::Chip>;

  // Without peers, only this rank's chip is really there.
  World(Chips chips, bool has_peers, pjrt::Options overlap_options);

  bool has_peers() const { return has_peers_; }
  const pjrt::Chip& chip(int64_t rank) const { return chips_.at(rank); }

  // For each group that the job makes, with this rank or without. Those of one size that are made
  // in a row and share no rank are siblings, as along one dimension of a mesh.
  void note_group(const std::string& name, const Dims& ranks);

  // A program with one group is for its members alone. With more, each member brings in its own
  // sibling of the other groups, and so on. Null if some rank is in no known sibling.
  ChipSetPtr chip_set(const std::vector<ChannelPtr>& groups);

 private:
  struct Siblings {
    std::string first_name;
    std::vector<Dims> groups;
    // By rank: the index of its group.
    std::unordered_map<int64_t, size_t> group_of;
  };

  ChipSetPtr make_chip_set(const std::vector<ChannelPtr>& groups) const;
  ChipSetPtr assign(const Dims& ranks, std::vector<Dims> members) const;

  const Chips chips_;
  const bool has_peers_;
  const pjrt::Options overlap_options_;
  std::mutex mutex_;
  std::shared_ptr<Siblings> latest_;
  std::map<std::string, std::shared_ptr<Siblings>> siblings_;
  std::map<std::vector<std::string>, ChipSetPtr> chip_sets_;
};

}  // namespace systole::distributed

#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/collective.h"
#include "distributed/watchdog.h"
#include "pjrt/client.h"

namespace systole::distributed {

// How one group's bytes travel.
class Transport {
 public:
  virtual ~Transport() = default;

  // `input` has at least one element and one dimension. A result on the device can be used at once;
  // one on the CPU, when the call is done. With `fuse`, the pending ops are the same on all ranks.
  // A failed input is no error here: it fails the results.
  virtual at::Tensor start(const CollectiveCallPtr& call, const Collective& collective,
                           const at::Tensor& input, bool fuse) = 0;
  // The call is done when all ranks have come.
  virtual void barrier(const CollectiveCallPtr& call) = 0;
  // Whether the other ranks exist.
  virtual bool has_peers() const { return true; }
};

struct Membership {
  std::string group;
  // The members' ranks in the world, and this one's position among them.
  Dims ranks;
  int position;
  std::shared_ptr<Watchdog> watchdog;

  int64_t world_rank() const { return ranks[position]; }
  int64_t position_in(const Channel& channel) const {
    return std::ranges::find(channel.members, world_rank()) - channel.members.begin();
  }
};

// XLA's collectives, between the devices of one PJRT slice. The ranks learn their ids by `store`.
std::unique_ptr<Transport> xla_transport(const Membership& membership,
                                         std::unique_ptr<KeyValueStore> store);
// Records the same programs for these chips, by rank in the world, but runs stand-ins.
std::unique_ptr<Transport> absent_transport(const Membership& membership,
                                            std::vector<pjrt::Chip> chips);
// Through the host, by Gloo's sends and receives.
std::unique_ptr<Transport> gloo_transport(const Membership& membership,
                                          c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace systole::distributed

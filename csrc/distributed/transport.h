#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/collective.h"
#include "distributed/watchdog.h"
#include "distributed/world.h"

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
  // Null unless its collectives are XLA's.
  virtual World* world() const { return nullptr; }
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

// Through the host, by Gloo's sends and receives. `gloo` is a group of these ranks in the world.
std::unique_ptr<Transport> gloo_transport(const Membership& membership,
                                          c10::intrusive_ptr<c10d::Backend> gloo, Dims gloo_ranks);
// XLA's collectives, between the devices of a PJRT slice. Sends and CPU tensors go by `host`.
std::unique_ptr<Transport> xla_transport(const Membership& membership, std::shared_ptr<World> world,
                                         std::unique_ptr<Transport> host);
// Stands in for a host transport whose other ranks do not exist.
std::unique_ptr<Transport> absent_transport();

// The tensor's value in its own shape, which may still be pending.
trace::ArrayPtr value_of(const at::Tensor& tensor);

}  // namespace systole::distributed

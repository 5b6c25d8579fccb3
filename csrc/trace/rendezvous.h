#pragma once

#include <optional>
#include <unordered_map>

#include "base/signal.h"
#include "hlo/fragment.h"
#include "pjrt/handles.h"

namespace systole::trace {

// The chips that run a program together.
struct ReplicaGroup {
  ReplicaGroup(std::string chips, bool absent)
      : chips(std::move(chips)),
        absent(absent),
        hash(static_cast<int64_t>(std::hash<std::string>()(this->chips)) + (absent ? 1 : 0)) {}

  // Their ids in the order of the replicas, as the option pjrt::kReplicaChips takes them.
  std::string chips;
  // Whether this chip is the only one that is really there.
  bool absent;
  int64_t hash;
};

// By collective: what runs in its place where the peers are absent.
using StandIns = std::unordered_map<const hlo::Fragment*, hlo::FragmentPtr>;

// The chips' agreement on one launch of a tape that has collectives. All must run the very same
// executable. So such a tape has no scalar folded into it, is never split, and its key does not
// depend on who holds its inputs. The device calls the methods under its lock.
class Rendezvous {
 public:
  explicit Rendezvous(std::shared_ptr<const ReplicaGroup> replicas)
      : replicas(std::move(replicas)) {}
  virtual ~Rendezvous() = default;

  // The program is compiled. This sets `agreed`, now or later, and may be called again.
  virtual void announce(uint64_t fingerprint) = 0;
  virtual void launched(const pjrt::CompletionPtr& done) = 0;
  // This chip will not launch it.
  virtual void abandon(const Error& error) = 0;

  const std::shared_ptr<const ReplicaGroup> replicas;
  StandIns stand_ins;

  // The members below are final once this is set.
  Signal agreed;
  std::optional<Error> error;
  // The plugin joins the launches that have the same.
  int launch_id = 0;
};

using RendezvousPtr = std::shared_ptr<Rendezvous>;

}  // namespace systole::trace

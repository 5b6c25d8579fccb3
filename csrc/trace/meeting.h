#pragma once

#include <optional>
#include <unordered_map>

#include "base/signal.h"
#include "hlo/fragment.h"
#include "pjrt/handles.h"

namespace systole::graph {

// The chips that run a program together.
struct Team {
  Team(std::string chips, bool absent)
      : chips(std::move(chips)),
        absent(absent),
        hash(static_cast<int64_t>(std::hash<std::string>()(this->chips)) + (absent ? 1 : 0)) {}

  // Their ids in the order of the replicas, as the option pjrt::kReplicaChips takes them.
  std::string chips;
  // Whether this chip is the only one that is really there.
  bool absent;
  int64_t hash;
};

// One launch of a tape that has collectives. Every chip must run the very same executable, so such
// a tape has no number built in, is never split, and its key does not depend on who holds its
// inputs. The device calls the methods under its lock.
class Meeting {
 public:
  explicit Meeting(std::shared_ptr<const Team> team) : team(std::move(team)) {}
  virtual ~Meeting() = default;

  // The program is compiled. This sets `agreed`, now or later, and may be called again.
  virtual void announce(uint64_t fingerprint) = 0;
  virtual void launched(const pjrt::Event& done) = 0;
  // This chip will not launch it.
  virtual void abandon(const Error& error) = 0;

  const std::shared_ptr<const Team> team;
  // With absent peers, what runs here in the place of each collective.
  std::unordered_map<const hlo::Fragment*, hlo::FragmentPtr> stand_ins;

  // The members below are final once this is set.
  Signal agreed;
  std::optional<Error> error;
  // Launches meet only if theirs are equal.
  int launch_id = 0;
};

using MeetingPtr = std::shared_ptr<Meeting>;

}  // namespace systole::graph

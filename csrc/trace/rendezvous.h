#pragma once

#include <optional>

#include "base/signal.h"
#include "hlo/fragment.h"
#include "pjrt/handles.h"

namespace systole::trace {

// The chips that run a program together.
struct ChipAssignment {
  // The options that name them to XLA, and those that let collectives overlap with compute.
  pjrt::Options options, overlap_options;
  // By the slot of a process group: its members and those of its siblings, one group after the
  // other, by their places among the chips.
  std::vector<Dims> members;
  // Whether this chip is the only one that is really there.
  bool absent = false;
  // Of all these. It is the same on all those chips.
  int64_t hash = 0;
};

// The chips' agreement on the launches of one cut that have collectives. All must run the very same
// executables. So such a tape has no scalar folded into it, is never split once it is sealed, and
// its key does not depend on who holds its inputs. The device calls the methods under its lock.
class Rendezvous {
 public:
  enum class Scope : uint8_t {
    // A collective that is a program of its own.
    collective,
    // A compiled graph, on which the ranks have agreed.
    graph,
    // Ops that the user has promised are the same on all ranks, which may be padded and divided.
    region
  };

  Rendezvous(Scope scope, std::shared_ptr<const ChipAssignment> chips)
      : scope(scope), chips(std::move(chips)) {}
  virtual ~Rendezvous() = default;

  // All the programs are compiled. This sets `agreed`, now or later.
  virtual void announce(uint64_t fingerprint) = 0;
  // The next of them is launched, and has so many collectives.
  virtual void launched(int64_t collectives, const pjrt::CompletionPtr& done) = 0;
  // This chip will launch no more of them.
  virtual void abandon(const Error& error) = 0;
  // The last so many collectives stay on the open tape, with the rendezvous that this returns.
  virtual std::shared_ptr<Rendezvous> split_off(int64_t collectives) = 0;

  const Scope scope;
  // It changes as groups join, until the cut.
  std::shared_ptr<const ChipAssignment> chips;
  bool is_announced = false;

  // The members below may be read once this is set.
  Signal agreed;
  std::optional<Error> error;
  // Of the next launch. The plugin joins the launches that have the same.
  int launch_id = 0;
};

using RendezvousPtr = std::shared_ptr<Rendezvous>;

// The collectives in a captured graph. A fingerprint stands for the graph and how it reads its
// inputs.
class GraphCollectives {
 public:
  virtual ~GraphCollectives() = default;

  virtual int64_t world_rank() const = 0;
  // For one run of the graph, or null unless the ranks have agreed on it.
  virtual RendezvousPtr start(uint64_t fingerprint) = 0;
  // Waits for the other ranks, and returns whether all have come with the same.
  virtual bool agree_on(uint64_t fingerprint) = 0;
};

}  // namespace systole::trace

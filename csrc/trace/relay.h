#pragma once

#include "hlo/inlining.h"
#include "trace/tape.h"

namespace systole::hlo {
struct ReplicaGroups;
}

// How a value's failure reaches the ranks that receive it. Beside its data, each collective
// exchanges a code for the failure of its operand. The highest code is the result of its one check.
namespace systole::trace {

// Of the first of them, which is the cause of the rest.
FailureCode code_of(const Failures& failures);
// What this rank sends: a code that has no rank yet gets this one.
FailureCode sent_by(FailureCode code, int64_t rank);

// What a code that has arrived stands for.
Error describe(FailureCode code, const std::string& collective);

// This rank's part in a collective. All ranks run one program, so it is told in the node's scalars.
struct Role {
  int64_t rank;
  // Whether its operand goes into any result, and whether it keeps its own result.
  bool gives, takes;

  std::array<int32_t, 4> words() const;
};

// Adds those scalars and the check to a collective's fragment, which has no others. Returns
// `gives`.
hlo::Value add_relay(hlo::FragmentBuilder& builder, const hlo::ReplicaGroups& groups);
// A compiled graph fails as a whole, so its collectives need only one relay, among all its chips.
// That is a node which hands the graph's results on, and counts as its one collective.
hlo::FragmentPtr relay_after(const hlo::Fragment& graph);
bool is_relay(const hlo::Check& check);
bool is_collective(const Node& node);
int64_t count_collectives(const Tape& tape);
// Whether it is a collective that only overwrites this rank's operand, and so heals it.
bool ignores_operand(const Tape& tape, const Node& node);

// The failures that a tape with collectives inherits are told to it by the host, which must first
// know them. Returns whether it does: if not, a launch that is under way will tell more.
bool knows_inherited_failures(const Tape& tape);
// Of all the tape's words, with those codes in their places.
std::vector<int32_t> words_with_codes(const Tape& tape);

// The failures of the tape's own checks are followed on the device. This adds that to its program,
// node by node.
class CodeTracker {
 public:
  CodeTracker(const Tape& tape, hlo::Function& program) : tape_(tape), program_(program) {}

  void before(const Node& node, hlo::Ids& arguments);
  void after(const Node& node, const hlo::Ids& checks);

 private:
  std::optional<hlo::Id> highest(hlo::Ids codes);

  const Tape& tape_;
  hlo::Function& program_;
  // Absent for a value that depends on none of the checks.
  std::vector<std::optional<hlo::Id>> by_slot_;
  hlo::Ids of_node_;
};

}  // namespace systole::trace

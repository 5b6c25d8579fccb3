#pragma once

#include "trace/tape.h"

namespace systole::dynamic {

using namespace trace;

// One of a tape's numbers. It means the same on all tapes of one structure.
struct Place {
  Place operator+(int64_t dims) const { return {node, offset + dims}; }

  int64_t node = -1;
  // Among the numbers of the node's skeleton.
  int64_t offset = 0;
};

// Of the first dimension of a node's operand, and of its result.
inline Place operand_place(const Tape& tape, int64_t node, size_t operand) {
  const hlo::Fragment& fragment = *tape.nodes()[node].fragment;
  return {node, fragment.skeleton->offsets[fragment.function.body.parameters[operand]]};
}
inline Place result_place(const Tape& tape, int64_t node, size_t result) {
  const hlo::Fragment& fragment = *tape.nodes()[node].fragment;
  return {node, fragment.skeleton->offsets[fragment.function.body.results[result]]};
}

inline int64_t number_at(const Tape& tape, Place place) {
  return tape.nodes()[place.node].fragment->skeleton->numbers[place.offset];
}

// By input: where it is first used. The tape has no unused inputs.
inline std::vector<Place> input_places(const Tape& tape) {
  std::vector<Place> places(tape.inputs().size());
  for (int64_t node = 0; node < std::ssize(tape.nodes()); ++node) {
    for (size_t k = 0; Slot slot : tape.operands(tape.nodes()[node])) {
      if (slot < 0 && places[~slot].node < 0) places[~slot] = operand_place(tape, node, k);
      ++k;
    }
  }
  return places;
}

// A reason to think that a size varies, before it has been seen to.
struct Clue {
  enum class Source : uint8_t { seen_elsewhere, marked, marked_with_bound };

  // Absent if it is known only by its value.
  std::optional<Place> place;
  int64_t size;
  // The product of the sizes before it.
  int64_t outer;
  // The user's bound, or else the most that it is known to reach.
  int64_t bound;
  Source source = Source::seen_elsewhere;
};
using Clues = std::vector<Clue>;

}  // namespace systole::dynamic

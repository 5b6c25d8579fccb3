#pragma once

#include <algorithm>

#include "observe/metrics.h"
#include "trace/tape.h"

namespace systole::graph {

struct Division {
  std::vector<Tape::Part> parts;
  // Whether the last part is to stay open. It starts with two repeats, from which the next ones are
  // recognised.
  bool unfinished = false;

  bool changes_nothing() const { return parts.size() == 1 && std::ranges::is_sorted(parts[0]); }
};

// Cuts an open tape around what repeats on it, such as a model's layers, so that the repeats share
// a program. Null for a tape that stays whole.
std::shared_ptr<const Division> division_of(const Tape& tape, Cut cut);

}  // namespace systole::graph

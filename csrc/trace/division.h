#pragma once

#include <algorithm>

#include "base/memo.h"
#include "trace/cut.h"
#include "trace/tape.h"

namespace systole::trace {

struct Division {
  std::vector<Tape::Part> parts;
  // Whether the last part is to stay open. Of a full tape it starts with two repeats, from which
  // the next ones are recognised. At the start of backward it is what follows the layers, such as
  // the loss, which gains from one program with its own backward.
  bool unfinished = false;

  bool changes_nothing() const { return parts.size() == 1 && std::ranges::is_sorted(parts[0]); }
};

// Cuts an open tape around what repeats on it, such as a model's layers, so that the repeats share
// a program. Null for a tape that stays whole.
//
// For the ops `embed (norm attend add norm mlp add) x 12 head loss`, the parts are `embed`, twelve
// that are equal, and `head loss`: three programs, however deep the model is. Within the period,
// the cut falls where the fewest bytes cross it.
std::shared_ptr<const Division> division_of(const Tape& tape, Cut cut, Memos& memos);

}  // namespace systole::trace

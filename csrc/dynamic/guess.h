#pragma once

#include "dynamic/place.h"
#include "padding/variation.h"

namespace systole::dynamic {

// What probably varies in each node of a tape that has been seen at one size only. Null for a node
// in which nothing does.
std::vector<padding::VariationPtr> guess_variations(const Tape& tape, const Clues& clues,
                                                    Memos& memos);

}  // namespace systole::dynamic

#pragma once

#include "trace/tape.h"

namespace systole::graph {

// A whole tape as one fragment. It takes the tape's inputs and words, and returns `results`.
hlo::FragmentPtr merge(const Tape& tape, std::span<const Slot> results);

}  // namespace systole::graph

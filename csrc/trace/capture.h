#pragma once

#include "trace/tape.h"

namespace systole::trace {

// A word of a captured tape that holds 32 bits of a random op's key.
struct RandomWord {
  size_t position;
  int shift;
  bool starts_op;
};

// Ops that are recorded to become one fragment, and what each later call of it has to do anew.
struct Capture {
  Tape tape;
  std::vector<RandomWord> random_words;
  std::vector<std::function<void()>> warnings;
  bool takes_collectives = false;
  // Null until it has one.
  std::shared_ptr<GraphCollectives> collectives;
};

// A whole tape as one fragment. It takes the tape's inputs and words, and returns `results`.
hlo::FragmentPtr merge(const Tape& tape, std::span<const Slot> results);

}  // namespace systole::trace

#pragma once

#include <functional>

#include "observe/metrics.h"
#include "trace/tape.h"

// How the layer above learns of programs and cuts, to explain them.
namespace systole::graph {

// A tape that has no program yet.
struct Miss {
  Miss(const Tape& tape, Cut cut, int64_t number, bool number_changed);

  int64_t number;
  const char* cut;
  // Whether it has one, but with another offset or coefficient built in.
  bool number_changed;
  int64_t options;
  // By node. A digest stands for all that the node computes.
  std::vector<std::string> ops;
  std::vector<int64_t> digests;
  std::vector<std::string> input_types;
  std::vector<Slot> results;
  // Whether it has sizes that vary under bounds, and the ops that could not take such sizes.
  bool bounded = false;
  std::vector<std::string> unbounded;
};

// These run on the user's thread, with no lock held.
struct Observer {
  // If this throws, the tape stays where it is, to be tried again at the next cut. Returns the
  // user's line.
  std::function<std::string(const Miss&)> before_compile;
  // After a cut for which the user waited.
  std::function<void(const char* cut)> after_cut;
};

Observer& observer();

}  // namespace systole::graph

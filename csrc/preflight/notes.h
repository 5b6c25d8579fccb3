#pragma once

#include "preflight/dry_run.h"

namespace systole::preflight {

// What a dry run has done.
struct Notes {
  // An op with these types and arguments, where it was first called.
  struct OpCall {
    std::string op;
    LineId line;
    // Whether that was inside a compiled graph.
    bool captured;
    hlo::FragmentPtr fragment;
    std::vector<int32_t> words;
    hlo::Precision precision;
  };
  // Arrays that are alike: their type, their op, its line, and the bytes of one.
  using ArrayKind = std::tuple<std::string, std::string, int64_t, int64_t>;
  struct ProgramUse {
    std::string text;
    pjrt::Options options;
    // Positions in `calls`, by node. Empty until its first launch.
    std::vector<size_t> calls;
    // The most `other_bytes` of any of its launches, and how many arrays of each kind there were
    // during that one.
    int64_t most_other_bytes = -1;
    std::map<ArrayKind, int64_t> arrays;
  };
  struct MemoryAtLaunch {
    ProgramId program;
    // Of the arrays that are on the device and are not its inputs.
    int64_t other_bytes;
    // The most that tensors took, computed yet or not, since the launch before.
    int64_t tensor_bytes;
  };

  std::vector<OpCall> calls;
  std::map<ProgramId, ProgramUse> programs;
  std::vector<MemoryAtLaunch> launches;
};

// A dot, or a convolution seen as one: whether it is a dot, its rows, depth and columns, its FLOPs,
// and how many products of bfloat16 it takes.
using Product = std::tuple<bool, int64_t, int64_t, int64_t, double, int>;
std::vector<Product> products_of(const Notes::OpCall& call);
bool has_loop(const Notes::OpCall& call);

// Starts to listen. The other two need that.
void take_notes(const DryRun& dry_run);
Notes notes();
// The name of the op that made the array.
std::string maker_of(const Array& array);

}  // namespace systole::preflight

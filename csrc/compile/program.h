#pragma once

#include <optional>

#include "base/signal.h"
#include "hlo/library.h"
#include "trace/tape.h"

namespace systole::compile {

using namespace trace;
using Source = hlo::library::ModuleText;

// For each 32-bit word of a tape's scalars: whether its program has it folded in as a constant, or
// takes it at each launch.
class ScalarPlan {
 public:
  // Folds in what the fragments allow, but nothing that has changed since the `earlier` plan. Where
  // the nodes of one call on lists or the rounds of a loop have equal scalars, such as a learning
  // rate, they share a word, unless such scalars have differed since. XLA then compiles their loops
  // once.
  ScalarPlan(const Tape& tape, const ScalarPlan* earlier);

  // Whether the tape's scalars equal the folded ones, and each other where they share a word.
  bool fits(const Tape& tape) const;
  bool folded(size_t word) const { return folded_[word]; }
  // Where on the device a word is that is not folded.
  int64_t position(size_t word) const { return positions_[word]; }
  // The words that are uploaded, in their order on the device.
  const std::vector<uint32_t>& passed() const { return passed_; }

 private:
  bool shares_fit(const Tape& tape) const;

  bool may_share_;
  std::vector<bool> folded_;
  std::vector<int32_t> values_;
  std::vector<uint32_t> passed_, constant_, shared_, positions_;
};

// Of a sealed tape, or of its outline. The program takes the tape's inputs and then, if any are
// passed, the words. It returns the tape's outputs and then, if there are checks, their results.
// Without peers, stand-ins take the place of its collectives.
Source source_of(const Tape& tape, const ScalarPlan& scalars, bool has_peers = true);

// A module for any StableHLO consumer: the scalars are constants, and the checks are left out.
std::string standalone_text(const hlo::Fragment& fragment, std::span<const int32_t> words,
                            hlo::Precision precision, const target::Target& lowered_for);

struct Program {
  Program(ProgramId id, ScalarPlan scalars) : id(id), scalars(std::move(scalars)) {}

  const ProgramId id;
  const ScalarPlan scalars;
  // These two are set before it compiles. The description has its number, its ops and that line.
  std::string users_line, description;
  // A plugin may refuse a program only when it runs it, so a first launch can still fail.
  std::atomic<bool> has_run = false;
  // The members below are final once this is set.
  Signal compiled;
  std::optional<Error> error;
  pjrt::LoadedExecutable executable;
  pjrt::Footprint footprint;
  // Takes its code off the compiler's count when it goes.
  std::shared_ptr<void> code_receipt;
};

using ProgramPtr = std::shared_ptr<Program>;

}  // namespace systole::compile

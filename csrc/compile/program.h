#pragma once

#include <optional>

#include "base/signal.h"
#include "hlo/library.h"
#include "trace/tape.h"

namespace systole::graph {

// How a program treats each word of its tape's scalars.
class WordPlan {
 public:
  // Bakes in what the fragments allow, except what `earlier` passed at run time or had otherwise.
  // The nodes of one call on lists read equal scalars from one word, unless that failed `earlier`.
  WordPlan(const Tape& tape, const WordPlan* earlier);

  // Whether the tape's scalars equal the baked ones, and each other where they share a word.
  bool fits(const Tape& tape) const;
  bool baked(size_t word) const { return baked_[word]; }
  // Where on the device a word is that is not baked.
  int64_t position(size_t word) const { return positions_[word]; }
  // The words that are uploaded, in their order on the device.
  const std::vector<uint32_t>& passed() const { return passed_; }

 private:
  bool shares_fit(const Tape& tape) const;

  bool may_share_;
  std::vector<bool> baked_;
  std::vector<int32_t> values_;
  std::vector<uint32_t> passed_, constant_, shared_, positions_;
};

// The program takes the tape's inputs and then, if any are passed, the words. It returns the
// tape's outputs and then, if there are checks, their results. `here` replaces the collectives
// whose peers are absent.
hlo::library::ModuleText program_text(const Tape& tape, const WordPlan& words, bool here = false);

// A module for any StableHLO consumer: the scalars are constants, and the checks are left out.
std::string standalone_text(const hlo::Fragment& fragment, std::span<const int32_t> words,
                            hlo::Precision precision);

struct Program {
  Program(int64_t number, WordPlan words) : number(number), words(std::move(words)) {}

  const int64_t number;
  const WordPlan words;
  // Its number, its ops and the user's line, for a launch that fails. Set before it compiles.
  std::string description;
  // A plugin may refuse a program only when it runs it, so a first launch can still fail.
  std::atomic<bool> has_run = false;
  // The members below are final once this is set.
  Signal compiled;
  std::optional<Error> error;
  pjrt::LoadedExecutable executable;
  pjrt::Footprint footprint;
};

using ProgramPtr = std::shared_ptr<Program>;

}  // namespace systole::graph

#pragma once

#include "trace/division.h"

namespace systole::dynamic {

using namespace trace;

// An array that needs other padding before a tape can run.
struct Repadding {
  ArrayPtr array;
  padding::LayoutPtr from, to;
};

// How an open tape is to run.
struct Arrangement {
  // Null if it stays whole.
  std::shared_ptr<const Division> division;
  // By node, or empty if all run as they are.
  Tape::Replacements replacements;
  std::vector<Repadding> repaddings;
  // Set if it runs at its exact sizes only because padding broke down.
  std::optional<Error> bug;
};

// Finds the sizes that vary between a device's tapes, and pads them to bounds.
class Bounder {
 public:
  explicit Bounder(Memos& memos);
  ~Bounder();
  Bounder(const Bounder&) = delete;
  Bounder& operator=(const Bounder&) = delete;

  // Sets the layouts of the tape's inputs and results. Padding takes no more than `spare_bytes`.
  Arrangement arrange(Tape& tape, Cut cut, int64_t spare_bytes);
  // For a tape that all ranks have, and must pad alike. Nothing that one rank has done by itself
  // counts, so this bounder must see no other tapes.
  Arrangement arrange_alike(Tape& tape, Cut cut);
  void mark(Array& array, const SizeMark& mark);
  // Notes a list of tensors that is about to be joined, and returns whether lists in its place keep
  // changing their length. `kind` is a hash of what stays the same.
  bool observe_list(uint64_t kind, int64_t length);
  void forget();

 private:
  struct State;

  Memos& memos_;
  std::unique_ptr<State> state_;
};

}  // namespace systole::dynamic

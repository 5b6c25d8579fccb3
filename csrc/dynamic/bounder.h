#pragma once

#include "dynamic/family.h"

namespace systole::dynamic {

// An array that needs other padding before a tape can run.
struct Repadding {
  ArrayPtr array;
  padding::LayoutPtr layout;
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

  // Sets the layouts of the tape's inputs and results. Padding takes no more than `spare_bytes`.
  Arrangement arrange(Tape& tape, Cut cut, int64_t spare_bytes);
  void mark(Array& array, const SizeMark& mark);
  void forget() { families_.clear(); }

 private:
  Family& family_of(const Tape& tape, Cut cut);

  Memos& memos_;
  Memo families_;
  // Of arrays that the open tape has yet to make.
  std::vector<SizeMark> marks_;
};

}  // namespace systole::dynamic

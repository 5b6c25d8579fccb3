#pragma once

#include "base/memo.h"
#include "dynamic/family.h"

namespace systole::graph {

// These hold for all devices.
struct BoundSettings {
  std::atomic<bool> enabled = true;
  // For tests: see padding::padded.
  std::atomic<bool> poison = false;
};
inline BoundSettings bound_settings;

// An array that has to lie otherwise in its buffer before a tape can run.
struct Move {
  ArrayPtr array;
  padding::LayoutPtr layout;
};

// How an open tape is to run.
struct Arrangement {
  // Null if it stays whole.
  std::shared_ptr<const Division> division;
  // By node, or empty if all run as they are.
  Tape::Replacements replacements;
  std::vector<Move> moves;
  // Set if it runs at its exact sizes only because padding broke down.
  std::optional<Error> bug;
};

// Finds the sizes that vary between a device's tapes, and pads them to bounds.
class Bounder {
 public:
  // Sets the layouts of the tape's inputs and results. Padding takes no more than `spare_bytes`.
  Arrangement arrange(Tape& tape, Cut cut, int64_t spare_bytes);
  void mark(Array& array, const Mark& mark);
  void forget() { families_ = new_families(); }

 private:
  using Families = Memo<std::unique_ptr<Family>>;
  static std::unique_ptr<Families> new_families() { return std::make_unique<Families>(256); }

  std::unique_ptr<Families> families_ = new_families();
  // Of arrays that the open tape has yet to make.
  std::vector<Mark> marks_;
};

}  // namespace systole::graph

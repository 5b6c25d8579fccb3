#pragma once

#include <map>

#include "dynamic/varying_sizes.h"

namespace systole::dynamic {

// What the choice of bounds remembers of a family. Its lists of bounds are by symbol.
struct BoundHistory {
  // Smaller bounds than those that some tapes ran with, and the work that they would have saved.
  struct Wish {
    Dims bounds;
    double saving = 0;
  };

  // Takes all to the symbols of the next tape.
  void renumber(const VaryingSizes& sizes);

  // The bounds that have been compiled, oldest first.
  std::vector<Dims> programs;
  // For tapes with the same closest bounds, and for those whose work is within a factor of two.
  std::map<Dims, Wish> wishes;
  std::map<int, Wish> wishes_by_octave;
  // The least bound, and for how many groups of sizes that was worked out.
  int64_t least = 0;
  size_t least_for_groups = 0;
  // How many tapes in a row had padded inputs, and had to copy large ones to another layout.
  int padded_runs = 0, copying_runs = 0;
  // Whether it began among many new families, with which it will share small programs.
  bool is_irregular = false;
};

}  // namespace systole::dynamic

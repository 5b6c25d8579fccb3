#pragma once

#include <map>
#include <set>

#include "hlo/fragment.h"
#include "padding/axis.h"

namespace systole::padding {

// What changes in a fragment from one use to the next. It is only advice: whatever is marked, the
// padded fragment computes the right values for the sizes that it was made from.
struct Marks {
  // By place in the outline.
  std::vector<bool> numbers;
  // The scalars that a program should not build in.
  std::vector<bool> scalars;
  int64_t hash = 0;
};

// A fragment's marks, and what they say of its present sizes.
struct Variation {
  Variation(const hlo::Fragment& fragment, std::shared_ptr<const Marks> marks);

  std::shared_ptr<const Marks> marks;
  std::set<int64_t> sizes;
  // The sizes that a reshape shows to be products. The factors have no bounds yet.
  std::map<int64_t, Axis> products;
  // Of the values that vary and take work to compute.
  int64_t bytes = 0;
};
using VariationPtr = std::shared_ptr<const Variation>;

// Whether XLA usually fuses the instruction away.
bool takes_no_work(const hlo::Instruction& instruction);

// Marks what `earlier` did, the numbers that differ from those of `first`, and the given scalars.
VariationPtr compare(const hlo::Fragment& fragment, const hlo::Outline& first,
                     const Variation* earlier, const Dims& changed_scalars);
// For a fragment that has been seen at one size only: marks the numbers that look like `sizes`.
VariationPtr guess(const hlo::Fragment& fragment, const std::set<int64_t>& sizes,
                   const Dims& changed_scalars);

}  // namespace systole::padding

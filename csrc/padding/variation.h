#pragma once

#include <map>
#include <set>

#include "base/memo.h"
#include "hlo/fragment.h"
#include "padding/axis.h"

namespace systole::padding {

// What changes in a fragment from one use to the next. It is only advice: whatever it says, the
// padded fragment computes the right values for the sizes that it was made from.
struct Varying {
  // For each of the skeleton's numbers, whether it varies.
  std::vector<bool> numbers;
  // For each scalar, whether it varies, so that a program should not hold it as a constant.
  std::vector<bool> scalars;
  int64_t hash = 0;
};

// What varies in a fragment, and what follows from that at its present sizes.
struct Variation {
  Variation(const hlo::Fragment& fragment, std::shared_ptr<const Varying> varying);

  std::shared_ptr<const Varying> varying;
  // The present values of the dimensions that vary.
  std::set<int64_t> sizes;
  // The sizes that a reshape shows to be products. The factors have no bounds yet.
  std::map<int64_t, Axis> products;
  // Of the values that vary and take work to compute.
  int64_t bytes = 0;

  // An estimate of the host memory that it holds.
  int64_t host_bytes() const;
};
using VariationPtr = std::shared_ptr<const Variation>;

// What varies is all that did in `earlier`, the numbers that differ from those of `first`, and the
// scalars at the given positions.
VariationPtr compare(const hlo::Fragment& fragment, const hlo::Skeleton& first,
                     const Variation* earlier, const Dims& changed_scalars, Memos& memos);
// For a fragment that has been seen at one size only: the numbers that look like `sizes` vary.
VariationPtr guess(const hlo::Fragment& fragment, const std::set<int64_t>& sizes,
                   const Dims& changed_scalars, Memos& memos);

}  // namespace systole::padding

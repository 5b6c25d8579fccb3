#pragma once

#include "base/memo.h"
#include "hlo/fragment.h"
#include "padding/axis.h"

// Padding lets one program serve many sizes. Take the sum of a vector that has had 37 elements and
// now has 41. Its fragment, and the one that `padded` makes of it for a bound of 48, are:
//
//   sum(x: f32[41])        sum(select(iota(48) < n, x: f32[48], 0)), where the scalar n is 41
//
// 1. Comparing the two calls' skeletons shows that the 41 varies (variation.h).
// 2. Each size that varies gets a bound (bounds.h), and arrays are stored at their bounds (axis.h).
// 3. Each instruction is rebuilt at the bounds by its op's rule (rules.h). Padding may hold
//    anything, so the rule for `reduce` first fills it with the initial value.
// 4. The sizes that the rules need become scalars (sizes.h), which the host passes at each launch.
namespace systole::padding {

struct Variation;

// A fragment that does on padded arrays what another does on exact ones. Its text depends on the
// bounds, and the sizes are only in `words`.
struct Padded {
  hlo::FragmentPtr fragment;
  // The values of the scalars that padding added, after those of the original.
  std::vector<int32_t> words;
  // How it expects its arrays to be padded, and how its results are.
  std::vector<LayoutPtr> arrays, results;
  // Like the variation's bytes, with the padding; and those of the largest such value.
  double bytes = 0, largest_bytes = 0;
};

// `axes` has one for each of the variation's sizes. With `poison`, all padding holds NaNs and
// extreme integers, so that a leak would show.
std::shared_ptr<const Padded> padded(const hlo::Fragment& fragment, const Variation& variation,
                                     const Axes& axes, bool poison, Memos& memos);

}  // namespace systole::padding

#pragma once

#include "padding/bounds.h"
#include "padding/variation.h"

namespace systole::padding {

// A fragment that does on padded arrays what another does on exact ones. Its text depends on the
// bounds, and the sizes are only in its words.
struct Padded {
  hlo::FragmentPtr fragment;
  // For the scalars that follow the original's.
  std::vector<int32_t> words;
  std::vector<LayoutPtr> arrays, results;
  // Like the variation's bytes, with the padding; and those of the largest such value.
  double bytes = 0, largest_bytes = 0;
};

// With `poison`, all padding holds NaNs and extreme integers, so that a test would see a leak.
std::shared_ptr<const Padded> padded(const hlo::Fragment& fragment, const Variation& variation,
                                     const Bounds& bounds, bool poison);

}  // namespace systole::padding

#pragma once

#include <map>

#include "base/memo.h"
#include "hlo/fragment.h"

namespace systole::padding {

// Stands for the dimensions of a fragment that vary and have always been equal. Two sizes that are
// equal only by chance have a symbol each, and so can have a bound each.
using Symbol = int32_t;
inline constexpr Symbol kFixed = -1;

// What changes in a fragment from one use to the next. It is only advice: as long as dimensions
// that have to agree share a symbol, the padded fragment is right for the sizes that it was made
// from.
struct Varying {
  // For each of the skeleton's numbers: whether it varies, and whether that is still only a guess.
  std::vector<bool> numbers, guessed;
  // Likewise. Only a dimension can have one.
  std::vector<Symbol> symbols;
  // For each scalar, whether it varies, so that a program should not hold it as a constant.
  std::vector<bool> scalars;
  int64_t hash = 0;
};

// A dimension, or a factor of one.
struct Extent {
  int64_t size;
  Symbol symbol;
};
using Extents = std::vector<Extent>;

// The bytes of the values that take work to compute, and the arithmetic of matrix products.
struct Work {
  double bytes = 0, flops = 0;
};
// A polynomial: each entry is to be multiplied by the sizes that its symbols stand for.
using WorkBySize = std::map<std::vector<Symbol>, Work>;

// What varies in a fragment, and what follows from that at its present sizes.
struct Variation {
  Variation(const hlo::Fragment& fragment, std::shared_ptr<const Varying> varying);

  std::shared_ptr<const Varying> varying;
  // By symbol: its present value, and its first place among the skeleton's numbers.
  Dims sizes, offsets;
  // The sizes that a reshape shows to be products.
  std::map<Symbol, Extents> products;
  // Of what varies.
  WorkBySize work;

  // An estimate of the host memory that it holds.
  int64_t host_bytes() const;
};
using VariationPtr = std::shared_ptr<const Variation>;

// What varies is all that did in `earlier`, the numbers that differ from those of `first`, and the
// scalars at the given positions. A guess that has not come true stays only with `keeps_guesses`.
VariationPtr compare(const hlo::Fragment& fragment, const hlo::Skeleton& first,
                     const Variation* earlier, bool keeps_guesses, const Dims& changed_scalars,
                     Memos& memos);
// For a fragment that has been seen at one size only: the dimensions at these offsets in its
// skeleton vary, and so do the other numbers that look like them.
VariationPtr guess(const hlo::Fragment& fragment, const Dims& offsets, const Dims& changed_scalars,
                   Memos& memos);

}  // namespace systole::padding

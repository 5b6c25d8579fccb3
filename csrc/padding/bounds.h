#pragma once

#include <map>
#include <set>

#include "padding/axis.h"

namespace systole::padding {

// The bounds are 2, 4, 8, 16, 32, 48, 80, 128, 192, 256, 384, 512 and so on.
int64_t bound_from(int64_t size);
// The largest that is no greater; at least the first.
int64_t bound_below(int64_t size);

// Gives an axis to each size that varies on one tape. Equal sizes get the same, so that whatever
// has to agree between two ops does.
class Bounds {
 public:
  // Where padding is cheap, bounds start here and go up in steps of it.
  static constexpr int64_t kCoarse = 128;

  void add(const std::set<int64_t>& sizes, const std::map<int64_t, Axis>& products);
  // Adopts an input's factors and the bounds that the user gave it, so that it need not be copied.
  // With `in_lower_bounds`, its other bounds are adopted too, where they are lower than ours. A
  // higher one was chosen because the array is small, and so it is cheap to copy.
  void follow(const Layout& layout, bool in_lower_bounds);
  // The bound to use for a size, unless it is too small for that size's neighbours.
  void prefer(int64_t size, int64_t bound, bool given = false);

  bool has(int64_t size) const { return sizes_.contains(size); }
  // The sizes that are no products, in groups that share a bound. A length and the one after it
  // would otherwise cross a bound at different steps, which costs a program.
  std::vector<Dims> groups() const;
  // Gives each group a bound, and returns them. One that is chosen afresh is at least `least`.
  Dims choose(int64_t least);
  Axis axis(int64_t size) const;

 private:
  std::set<int64_t> sizes_;
  std::map<int64_t, Axis> products_;
  std::map<int64_t, Factor> preferred_, chosen_;
  std::map<int64_t, int64_t> inherited_;
};

}  // namespace systole::padding

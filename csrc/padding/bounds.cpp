#include "padding/bounds.h"

#include <algorithm>
#include <bit>

namespace systole::padding {
namespace {

// Sizes this close are taken to move together.
constexpr int64_t kNear = 4;

}  // namespace

int64_t bound_from(int64_t size) {
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(size, 2)));
  if (size > 48 && size <= 80) return 80;
  return size > 32 && power != 128 && size <= power / 4 * 3 ? power / 4 * 3 : power;
}

int64_t bound_below(int64_t size) {
  int64_t bound = bound_from(0);
  while (bound_from(bound + 1) <= size) bound = bound_from(bound + 1);
  return bound;
}

void Bounds::add(const std::set<int64_t>& sizes, const std::map<int64_t, Axis>& products) {
  sizes_.insert(sizes.upper_bound(0), sizes.end());
  products_.insert(products.begin(), products.end());
}

void Bounds::follow(const Layout& layout, bool in_lower_bounds) {
  for (const Axis& axis : layout.axes) {
    if (!varies(axis) || !sizes_.contains(size_of(axis))) continue;
    if (axis.size() > 1) products_[size_of(axis)] = axis;
    for (const Factor& factor : axis) {
      if (!factor.varies) continue;
      sizes_.insert(factor.size);
      if (factor.given) prefer(factor.size, factor.bound, true);
      if (in_lower_bounds) inherited_[factor.size] = factor.bound;
    }
  }
}

void Bounds::prefer(int64_t size, int64_t bound, bool given) {
  Factor& old = preferred_.try_emplace(size, Factor{size, 0}).first->second;
  if (std::pair(given, bound) > std::pair(old.given, old.bound)) old = {size, bound, true, given};
  if (given) products_.erase(size);
}

std::vector<Dims> Bounds::groups() const {
  std::vector<Dims> groups;
  for (int64_t size : sizes_) {
    if (products_.contains(size)) continue;
    if (groups.empty() || size > groups.back().back() + kNear) groups.emplace_back();
    groups.back().push_back(size);
  }
  return groups;
}

Dims Bounds::choose(int64_t least) {
  Dims bounds;
  for (const Dims& group : groups()) {
    const int64_t largest = group.back();
    Factor best{0, 0};
    for (int64_t size : group) {
      const auto found = preferred_.find(size);
      if (found == preferred_.end() || found->second.bound < largest) continue;
      const Factor& other = found->second;
      if (std::pair(other.given, other.bound) > std::pair(best.given, best.bound)) best = other;
    }
    if (best.bound == 0) {
      best.bound = bound_from(least == kCoarse ? (largest + kCoarse - 1) / kCoarse * kCoarse
                                               : std::max(largest, least));
    }
    for (int64_t size : group) {
      const auto found = inherited_.find(size);
      if (!best.given && found != inherited_.end() && found->second >= largest)
        best.bound = std::min(best.bound, found->second);
    }
    for (int64_t size : group) chosen_[size] = {size, best.bound, true, best.given};
    bounds.push_back(best.bound);
  }
  return bounds;
}

Axis Bounds::axis(int64_t size) const {
  const auto product = products_.find(size);
  if (product == products_.end()) return {chosen_.at(size)};
  Axes parts;
  for (const Factor& factor : product->second)
    parts.push_back(factor.varies ? axis(factor.size) : exact(factor.size));
  return flattened(parts);
}

}  // namespace systole::padding

#include "padding/axis.h"

#include <algorithm>
#include <cstring>

namespace systole::padding {
namespace {

// The same places in the fewest factors, each of which has padding but the first.
Axis merged(const Axis& axis) {
  Axis result{{1, 1}};
  for (const Factor& factor : axis) {
    if (factor.size < factor.bound) result.push_back({1, 1});
    result.back() = {result.back().size * factor.size, result.back().bound * factor.bound};
  }
  return result;
}

// Calls `copy(dense, padded, count)` for each run of bytes.
template <class Copy>
void for_each_run(const Layout& layout, const Copy& copy) {
  Axis axis = flattened(layout.axes);
  axis.push_back(exact(item_size(layout.stored.dtype))[0]);
  axis = merged(axis);
  const int64_t total = size_of(axis), run = axis.back().size;
  for (int64_t dense = 0; dense < total; dense += run) {
    int64_t rest = dense, padded = 0, stride = 1;
    for (size_t i = axis.size(); i-- > 0; rest /= axis[i].size, stride *= axis[i].bound)
      padded += rest % axis[i].size * stride;
    copy(dense, padded, static_cast<size_t>(run));
  }
}

}  // namespace

Axis exact(int64_t size) { return {{size, size}}; }

int64_t size_of(const Axis& axis) {
  int64_t size = 1;
  for (const Factor& factor : axis) size *= factor.size;
  return size;
}

int64_t bound_of(const Axis& axis) {
  int64_t bound = 1;
  for (const Factor& factor : axis) bound *= factor.bound;
  return bound;
}

bool varies(const Axis& axis) { return std::ranges::any_of(axis, &Factor::varies); }

bool is_contiguous(const Axis& axis) {
  return axis.empty() ||
         std::none_of(axis.begin() + 1, axis.end(), [](const Factor& f) { return f.varies; });
}

Axis flattened(const Axes& axes) {
  Axis all;
  for (const Axis& axis : axes) all.insert(all.end(), axis.begin(), axis.end());
  return all;
}

Dims bounds_of(const Axes& axes) {
  Dims dims;
  dims.reserve(axes.size());
  for (const Axis& axis : axes) dims.push_back(bound_of(axis));
  return dims;
}

bool are_alike(const Type& type, const LayoutPtr& a, const LayoutPtr& b) {
  if (a == b) return true;
  if (!a || !b) return (a ? a : b)->stored == type;
  return a->axes == b->axes ||
         (a->stored == b->stored && merged(flattened(a->axes)) == merged(flattened(b->axes)));
}

void pad(const Layout& layout, const std::byte* dense, std::byte* padded) {
  for_each_run(layout, [&](int64_t from, int64_t to, size_t count) {
    std::memcpy(padded + to, dense + from, count);
  });
}

void unpad(const Layout& layout, const std::byte* padded, std::byte* dense) {
  for_each_run(layout, [&](int64_t to, int64_t from, size_t count) {
    std::memcpy(dense + to, padded + from, count);
  });
}

}  // namespace systole::padding

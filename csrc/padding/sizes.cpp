#include "padding/sizes.h"

#include <algorithm>
#include <numeric>

namespace systole::padding {
namespace {

using namespace hlo;

Dims bounds_by_factor(const Axis& axis) {
  Dims dims;
  for (const Factor& factor : axis) dims.push_back(factor.bound);
  return dims;
}

// Takes what both have in common off their ends, reverses them, and returns its places.
int64_t strip_common_end(Axis& a, Axis& b) {
  int64_t places = 1;
  while (true) {
    for (Axis* axis : {&a, &b}) {
      while (!axis->empty() && axis->back() == exact(1)[0]) axis->pop_back();
    }
    if (a.empty() || b.empty()) break;
    Factor &x = a.back(), &y = b.back();
    if (x.varies && x == y) {
      places *= x.bound;
      x = y = exact(1)[0];
      continue;
    }
    const int64_t common = x.varies || y.varies ? 1 : std::gcd(x.size, y.size);
    if (common == 1) break;
    places *= common;
    x = exact(x.size / common)[0];
    y = exact(y.size / common)[0];
  }
  std::ranges::reverse(a);
  std::ranges::reverse(b);
  return places;
}

}  // namespace

Number length_of(const Axis& axis) { return {size_of(axis), varies(axis)}; }

Value along(const Value& vector, const Dims& dims, int64_t dim) {
  return broadcast_in_dim(vector, dims, {dim});
}

Axes contiguous(Axes axes, const Dims& dims) {
  for (int64_t dim : dims) {
    if (!is_contiguous(axes[dim])) axes[dim] = {{size_of(axes[dim]), bound_of(axes[dim]), true}};
  }
  return axes;
}

Value Sizes::operand(int64_t bits, DType dtype) {
  slots.push_back({dtype, Folding::never});
  words.push_back(static_cast<int32_t>(bits));
  if (word_count(dtype) == 2) words.push_back(static_cast<int32_t>(bits >> 32));
  return Builder::current().parameter({dtype, {}});
}

Value Sizes::of(Number number, DType dtype) {
  require(dtype == i64 || std::abs(number.value) < INT32_MAX / 2, "too large to be padded");
  return number.varies ? operand(number.value, dtype == i64 ? i64 : i32).to(dtype)
                       : scalar(dtype, number.value);
}

Value Sizes::in_use(const Axis& axis) {
  if (is_contiguous(axis)) return iota({bound_of(axis)}, 0) < of(length_of(axis));
  const Dims dims = bounds_by_factor(axis);
  Value all;
  for (int64_t i = 0; i < std::ssize(axis); ++i) {
    if (!axis[i].varies) continue;
    const Value inside = iota(dims, i) < of({axis[i].size, true});
    all = all.defined() ? all & inside : inside;
  }
  return flatten(all);
}

Value Sizes::index(const Axis& axis) {
  require(bound_of(axis) < INT32_MAX, "too large to be padded");
  if (is_contiguous(axis)) return iota({bound_of(axis)}, 0);
  const Dims dims = bounds_by_factor(axis);
  Value index = iota(dims, 0);
  for (int64_t i = 1; i < std::ssize(axis); ++i)
    index = index * of({axis[i].size, axis[i].varies}) + iota(dims, i);
  return flatten(index);
}

// Where the elements with these indices are.
Value Sizes::place(const Axis& axis, Value index) {
  require(bound_of(axis) < INT32_MAX, "too large to be padded");
  if (is_contiguous(axis)) return index;
  Value place = zeros_like(index);
  int64_t stride = 1;
  for (size_t i = axis.size() - 1; i > 0; stride *= axis[i--].bound) {
    const Value size = of({axis[i].size, axis[i].varies});
    place = place + index % size * stride;
    index = index / size;
  }
  return place + index * stride;
}

Value Sizes::masked(const Value& x, const Axes& axes, const Dims& dims, const Operand& fill) {
  Value used;
  for (int64_t dim : dims) {
    if (!varies(axes[dim])) continue;
    const Value inside = along(in_use(axes[dim]), x.dims(), dim);
    used = used.defined() ? used & inside : inside;
  }
  return used.defined() ? select(used, x, fill) : x;
}

Value Sizes::rearranged(const Value& x, const Axes& from, const Axes& to) {
  const Dims dims = bounds_of(to);
  if (x.numel() == 0 || product(dims) == 0) return zeros(dims, x.dtype());
  Axis source = flattened(from), target = flattened(to);
  const int64_t inner = strip_common_end(source, target), outer = strip_common_end(source, target);
  if (source.empty() && target.empty()) return reshape(x, dims);
  const Value rows = reshape(x, {outer, bound_of(source), inner});
  if (is_contiguous(source) && is_contiguous(target))
    return reshape(padded_slice(rows, 1, 0, bound_of(target)), dims);
  const Value places = unsqueeze(place(source, index(target)), 1);
  return reshape(move_dim(gather(rows, places, {{1}}), 0, 1), dims);
}

Value Sizes::converted(Value x, Axes from, const Axes& to) {
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (from[dim] == to[dim]) continue;
    const Axes before = from;
    from[dim] = to[dim];
    x = is_contiguous(before[dim]) && is_contiguous(to[dim])
            ? padded_slice(x, dim, 0, bound_of(to[dim]))
            : rearranged(x, before, from);
  }
  return x;
}

Value padded_slice(const Value& x, int64_t dim, int64_t start, int64_t length) {
  const int64_t first = std::clamp<int64_t>(start, 0, x.size(dim));
  const int64_t count = std::clamp(start + length, first, x.size(dim)) - first;
  if (count == 0) return zeros(with(x.dims(), dim, length), x.dtype());
  return pad_dim(narrow(x, dim, first, count), 0, dim, first - start,
                 length - count - (first - start));
}

Value padded_slice(const Value& x, int64_t dim, const Value& start, int64_t length, int64_t before,
                   int64_t after) {
  Values starts(x.rank(), scalar(start.dtype(), 0));
  starts[dim] = start + before;
  return dynamic_slice(pad_dim(x, 0, dim, before, std::max(after, length - before - x.size(dim))),
                       starts, with(x.dims(), dim, length));
}

}  // namespace systole::padding

// Padding for the instructions that move elements.
#include <algorithm>

#include "padding/rules.h"

namespace systole::padding {
namespace {

using namespace hlo;

// The dimensions along which one is not just the other.
Dims differing(const Axes& a, const Axes& b) {
  Dims dims = range(std::ssize(a));
  std::erase_if(dims, [&](int64_t dim) { return a[dim] == b[dim]; });
  return dims;
}

// XLA would keep a window inside the buffer, and this keeps it inside the array.
Values starts_of(Site& site, size_t first, const Axes& window) {
  Values starts(site.operands.begin() + static_cast<ptrdiff_t>(first), site.operands.end());
  for (size_t dim = 0; dim < starts.size(); ++dim) {
    const Number whole = length_of(site.in[0][dim]), part = length_of(window[dim]);
    if (site.in_range[first + dim] || (!whole.varies && !part.varies)) continue;
    starts[dim] =
        clamp(starts[dim], 0, site.sizes.of({whole.value - part.value, true}, starts[dim].dtype()));
  }
  return starts;
}

// Writes the part of `update` that is in use. Both are plain along `dims`, and alike otherwise.
Value written(Sizes& sizes, const Value& x, Value update, const Axes& axes, const Dims& dims,
              Values starts) {
  std::vector<std::pair<int64_t, Value>> masks;
  for (int64_t dim : dims) {
    if (!varies(axes[dim])) continue;
    // A window that would pass the end starts earlier, and the update lies further along in it.
    const int64_t length = std::min(update.size(dim), x.size(dim));
    const Value corner = minimum(starts[dim], x.size(dim) - length);
    const Value shift = (starts[dim] - corner).to(i32), index = iota({length}, 0) - shift;
    update = Sizes::window(update, dim, -shift, length, length, 0);
    masks.emplace_back(dim, (index >= 0) & (index < sizes.of(length_of(axes[dim]))));
    starts[dim] = corner;
  }
  for (const auto& [dim, mask] : masks) {
    update =
        select(along(mask, update.dims(), dim), update, dynamic_slice(x, starts, update.dims()));
  }
  return dynamic_update_slice(x, update, starts);
}

Addressing addressing_of(const Site& site) {
  require(!varies(site.in[1].back()), "the number of coordinates in an index may not vary");
  return {site.list(4), site.list(2), site.list(3)};
}

Value wide_enough(const Value& indices) {
  return indices.dtype() == i32 ? indices : indices.to(i64);
}

}  // namespace

Values pad_bitcast(Site& site) {
  const Axes& longer = site.in[0].size() > site.out[0].size() ? site.in[0] : site.out[0];
  require(site.in[0].size() == site.out[0].size() || !varies(longer.back()),
          "the parts of a number may not vary");
  return {};
}

Values pad_broadcast(Site& site) {
  Value& x = site.operands[0];
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    const Axis& axis = site.in[0][dim];
    if (axis == site.out[0][site.list(0)[dim]]) continue;
    require(size_of(axis) == 1, "a dimension is padded in two ways");
    x = narrow(x, dim, 0, 1);
  }
  return {};
}

Values pad_iota(Site& site) {
  const int64_t dim = site.list(0)[0];
  if (is_plain(site.out[0][dim])) return {};
  return {along(site.sizes.index(site.out[0][dim]).to(site.dtype), bounds_of(site.out[0]), dim)};
}

Values pad_reshape(Site& site) {
  return {site.sizes.rearranged(site.operands[0], site.in[0], site.out[0])};
}

Values pad_slice(Site& site) {
  Dims dims = range(site.operands[0].rank());
  std::erase_if(dims, [&](int64_t dim) {
    return site.in[0][dim] == site.out[0][dim] && site.list(0)[dim] == 0;
  });
  site.straighten(0, dims);
  Value x = site.operands[0];
  for (int64_t dim : dims) {
    const Number start = site.numbers[0][dim];
    const Axis& axis = site.out[0][dim];
    const int64_t step = site.list(2)[dim], length = (bound_of(axis) - 1) * step + 1;
    x = start.varies
            ? Sizes::window(x, dim, site.sizes.of(start), length, 0, varies(axis) ? length : 0)
            : Sizes::window(x, dim, start.value, length);
    x = narrow(x, dim, 0, bound_of(axis), step);
  }
  return {site.finish(x, dims)};
}

Values pad_dynamic_slice(Site& site) {
  const Values starts = starts_of(site, 1, site.out[0]);
  const Dims dims = differing(site.in[0], site.out[0]), bounds = bounds_of(site.out[0]);
  site.straighten(0, dims);
  Dims room(bounds.size());
  for (int64_t dim : dims) room[dim] = varies(site.out[0][dim]) ? bounds[dim] : 0;
  const Value x = hlo::pad(site.operands[0], 0, Dims(room.size()), room);
  return {site.finish(dynamic_slice(x, starts, bounds), dims)};
}

Values pad_dynamic_update_slice(Site& site) {
  const Values starts = starts_of(site, 2, site.in[1]);
  const Dims dims = differing(site.in[0], site.in[1]);
  site.straighten(0, dims);
  site.straighten(1, dims);
  return {site.finish(
      written(site.sizes, site.operands[0], site.operands[1], site.in[1], dims, starts), dims)};
}

Values pad_concatenate(Site& site) {
  const int64_t dim = site.list(0)[0];
  const auto is_padded = [&](const Axes& axes) { return varies(axes[dim]); };
  if (std::ranges::none_of(site.in, is_padded) && !is_padded(site.out[0])) return {};
  Value all;
  Number offset{0};
  for (size_t i = 0; i < site.in.size(); ++i) {
    const Number length = length_of(site.in[i][dim]);
    if (length.value == 0) continue;
    site.straighten(i, {dim});
    if (all.defined()) {
      Values starts(all.rank(), scalar(i32, 0));
      starts[dim] = site.sizes.of(offset);
      all = written(site.sizes, all, site.operands[i], site.in[i], {dim}, starts);
    } else {
      all = Sizes::window(site.operands[i], dim, 0, bound_of(site.out[0][dim]));
    }
    offset = {offset.value + length.value, offset.varies || length.varies};
  }
  return {site.finish(all, {dim})};
}

Values pad_pad(Site& site) {
  Dims low = site.list(0), high = site.list(1), gaps = site.list(2), dims;
  for (int64_t dim = 0; dim < std::ssize(low); ++dim) {
    const Axis &from = site.in[0][dim], &to = site.out[0][dim];
    const bool moves = site.numbers[0][dim].varies;
    if (!moves && (from == to ? !varies(from) || (low[dim] == 0 && gaps[dim] == 0)
                              : !varies(from) && !varies(to))) {
      continue;
    }
    dims.push_back(dim);
    low[dim] = high[dim] = 0;
  }
  site.straighten(0, dims);
  const Value& fill = site.operands[1];
  if (site.operands[0].numel() == 0) return {full(bounds_of(site.out[0]), site.dtype, fill)};
  Value x = hlo::pad(site.operands[0], fill, low, high, gaps);
  for (int64_t dim : dims) {
    const Number edge = site.numbers[0][dim], size = length_of(site.in[0][dim]);
    const int64_t length = bound_of(site.out[0][dim]);
    const Value start = site.sizes.of(edge), index = iota({length}, 0) - start;
    x = edge.varies ? Sizes::window(x, dim, -start, length, length, length)
                    : Sizes::window(x, dim, -edge.value, length);
    const Value end = site.sizes.of({(size.value - 1) * (gaps[dim] + 1) + 1, size.varies});
    x = select(along((index >= 0) & (index < end), x.dims(), dim), x, fill);
  }
  return {site.finish(x, dims)};
}

Values pad_reverse(Site& site) {
  site.straighten(0, site.list(0));
  Value x = reverse(site.operands[0], site.list(0));
  for (int64_t dim : site.list(0)) {
    const Number size = length_of(site.in[0][dim]);
    const int64_t bound = x.size(dim);
    if (size.varies) x = Sizes::window(x, dim, bound - site.sizes.of(size), bound, 0, bound);
  }
  return {site.finish(x, site.list(0))};
}

Values pad_gather(Site& site) {
  const Addressing addressing = addressing_of(site);
  site.straighten(0, addressing.indexed);
  Value indices = site.operands[1];
  if (std::ranges::any_of(addressing.indexed, [&](int64_t d) { return varies(site.in[0][d]); })) {
    indices = wide_enough(indices);
    Values last;
    for (int64_t dim : addressing.indexed)
      last.push_back(site.sizes.of(length_of(site.in[0][dim]), indices.dtype()) - 1);
    indices = minimum(indices, stack(last, 0));
  }
  return {gather(site.operands[0], indices, addressing)};
}

Values pad_scatter(Site& site) {
  const Addressing addressing = addressing_of(site);
  site.straighten(0, addressing.indexed);
  // What an index in the padding would update is skipped.
  const Value indices = site.sizes.masked(wide_enough(site.operands[1]), site.in[1],
                                          range(site.operands[1].rank()), -1);
  const Value x = scatter(site.operands[0], indices, site.operands[2], addressing,
                          [&](const Value& a, const Value& b) { return site.region({a}, {b})[0]; });
  return {site.finish(x, addressing.indexed)};
}

}  // namespace systole::padding

// Padding for the instructions that combine elements. The padding gets a value that has no effect.
#include <algorithm>

#include "hlo/convolution.h"
#include "padding/rules.h"

namespace systole::padding {
namespace {

using namespace hlo;

// Sets the high edge so that sliding over `places` gives at least `results`.
void reach(Window& window, int64_t dim, int64_t places, int64_t results) {
  const int64_t needed =
      (results - 1) * window.strides[dim] + (window.sizes[dim] - 1) * window.dilations[dim] + 1;
  const int64_t there = window.low[dim] + (places - 1) * window.input_dilations[dim] + 1;
  window.high[dim] = std::max<int64_t>(needed - there, 0);
}

Value cropped(const Value& x, const Dims& dims) {
  return slice(x, Dims(x.rank()), dims, Dims(x.rank(), 1));
}

}  // namespace

Values pad_reduce(Site& site) {
  const size_t count = site.out.size();
  for (size_t i = 0; i < count; ++i) {
    site.operands[i] =
        site.sizes.masked(site.operands[i], site.in[i], site.list(0), site.operands[count + i]);
  }
  return {};
}

// Both sides need it, since zero times NaN is NaN.
Values pad_dot(Site& site) {
  for (size_t i : {0, 1})
    site.operands[i] = site.sizes.masked(site.operands[i], site.in[i], site.list(2 + i), 0);
  return {};
}

Values pad_reduce_window(Site& site) {
  Window window{site.list(0), site.list(1), site.list(4), site.list(5), site.list(2), site.list(3)};
  Dims dims;
  for (int64_t dim = 0; dim < site.operands[0].rank(); ++dim) {
    const Axis &from = site.in[0][dim], &to = site.out[0][dim];
    const bool stays = from == to && window.sizes[dim] == 1 && window.low[dim] == 0 &&
                       window.strides[dim] == 1 && window.input_dilations[dim] == 1;
    if (stays || (!varies(from) && !varies(to))) continue;
    if (site.numbers[0][dim].varies || site.numbers[4][dim].varies) {
      const int64_t size = size_of(from);
      require(from == to && window.sizes[dim] == size && window.low[dim] == size - 1 &&
                  window.strides[dim] * window.dilations[dim] * window.input_dilations[dim] == 1,
              "only a scan's window may vary");
      window.low[dim] = (window.sizes[dim] = bound_of(from)) - 1;
    }
    reach(window, dim, bound_of(from), bound_of(to));
    dims.push_back(dim);
  }
  const size_t count = site.out.size();
  Values inputs, initial;
  for (size_t i = 0; i < count; ++i) {
    site.straighten(i, dims);
    initial.push_back(site.operands[count + i]);
    inputs.push_back(site.sizes.masked(site.operands[i], site.in[i], dims, initial.back()));
  }
  Values results = reduce_window(inputs, initial, window, site.region);
  for (size_t i = 0; i < count; ++i)
    results[i] = site.finish(cropped(results[i], bounds_of(site.out[i])), dims, i);
  return results;
}

Values pad_convolution(Site& site) {
  const int64_t rank = site.operands[0].rank() - 2;
  const Groups groups{site.list(4)[0], site.list(5)[0]};
  require((groups.batch == 1 || !varies(site.in[0][0])) &&
              (groups.batch * groups.features == 1 || !varies(site.in[1].back())) &&
              std::ranges::none_of(site.numbers[6], &Number::varies),
          "a convolution's groups and low edges may not vary");
  const Dims space = range(1, rank + 1);
  site.straighten(0, space);
  site.straighten(1, range(rank));
  // Each group of features has the kernel's padding.
  Axes axes = site.in[0];
  if (groups.features > 1 && varies(site.in[1][rank]))
    axes.back() = flattened({exact(groups.features), site.in[1][rank]});
  const Value x = site.sizes.masked(site.sizes.converted(site.operands[0], site.in[0], axes), axes,
                                    range(1, rank + 2), 0);
  const Value kernel = site.sizes.masked(site.operands[1], site.in[1], range(rank + 1), 0);

  Window window{pick(kernel.dims(), range(rank)),
                site.list(1),
                site.list(6),
                site.list(7),
                site.list(3),
                site.list(2)};
  const Dims bounds = bounds_of(site.out[0]);
  for (int64_t i = 0; i < rank; ++i) {
    if (varies(axes[i + 1]) || varies(site.in[1][i]) || varies(site.out[0][i + 1]))
      reach(window, i, x.size(i + 1), bounds[i + 1]);
  }
  return {site.finish(cropped(convolve(x, kernel, window, groups, site.dtype), bounds), space)};
}

Values pad_sort(Site& site) {
  const int64_t dim = site.list(0)[0];
  if (!varies(site.in[0][dim])) return {};
  for (size_t i = 0; i < site.in.size(); ++i) site.straighten(i, {dim});
  Values inputs = site.operands;
  inputs.push_back(along(site.sizes.in_use(site.in[0][dim]), inputs[0].dims(), dim));
  Values results = sort(inputs, dim, [&](const Values& left, const Values& right) {
    Values interleaved;
    for (size_t i = 0; i + 1 < left.size(); ++i)
      interleaved.insert(interleaved.end(), {left[i], right[i]});
    return left.back() & (~right.back() | site.region(interleaved, {})[0]);
  });
  results.pop_back();
  for (size_t i = 0; i < results.size(); ++i) results[i] = site.finish(results[i], {dim}, i);
  return results;
}

Values pad_top_k(Site& site) {
  const int64_t last = site.operands[0].rank() - 1;
  site.straighten(0, {last});
  // Floats are ordered by their bits, so this is below all others.
  const Value least = bitcast(scalar(i32, -1), f32);
  const Dims dims = bounds_of(site.out[0]);
  Value x = site.sizes.masked(site.operands[0], site.in[0], {last}, least);
  x = pad_dim(x, least, last, 0, std::max<int64_t>(dims[last] - x.size(last), 0));
  const Values best =
      Builder::current().append(site.instruction.name, {x}, {{f32, dims}, {i32, dims}},
                                {site.instruction.attributes.text, {{dims[last]}}});
  return {site.finish(best[0], {last}, 0), site.finish(best[1], {last}, 1)};
}

}  // namespace systole::padding

// Padding for the instructions that combine elements. The padding gets a value that has no effect.
#include <algorithm>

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

}  // namespace

Values pad_reduce(PaddedOp& op) {
  const Dims& dims = op.attributes<attr::Reduce>().dims;
  const size_t count = op.out.size();
  for (size_t i = 0; i < count; ++i) {
    op.operands[i] = op.sizes.masked(op.operands[i], op.in[i], dims, op.operands[count + i]);
  }
  return {};
}

// Both sides get zeros, since zero times NaN is NaN.
Values pad_dot(PaddedOp& op) {
  const Contraction& contraction = op.attributes<attr::Dot>().contraction;
  op.operands[0] = op.sizes.masked(op.operands[0], op.in[0], contraction.left, 0);
  op.operands[1] = op.sizes.masked(op.operands[1], op.in[1], contraction.right, 0);
  return {};
}

// Each signal is transformed by itself, so only their number may vary.
Values pad_fft(PaddedOp& op) {
  require(!varies(op.in[0].back()) && !varies(op.out[0].back()), "a signal's length may not vary");
  return {};
}

Values pad_reduce_window(PaddedOp& op) {
  const Window& original = op.attributes<attr::ReduceWindow>().window;
  const std::vector<Number> lengths = op.numbers(original.sizes), edges = op.numbers(original.low);
  Window window = original;
  Dims dims;
  for (int64_t dim = 0; dim < op.operands[0].rank(); ++dim) {
    const Axis &from = op.in[0][dim], &to = op.out[0][dim];
    const bool stays = from == to && window.sizes[dim] == 1 && window.low[dim] == 0 &&
                       window.strides[dim] == 1 && window.input_dilations[dim] == 1;
    if (stays || (!varies(from) && !varies(to))) continue;
    if (lengths[dim].varies || edges[dim].varies) {
      const int64_t size = size_of(from);
      require(from == to && window.sizes[dim] == size && window.low[dim] == size - 1 &&
                  window.strides[dim] * window.dilations[dim] * window.input_dilations[dim] == 1,
              "only a scan's window may vary");
      window.low[dim] = (window.sizes[dim] = bound_of(from)) - 1;
    }
    reach(window, dim, bound_of(from), bound_of(to));
    dims.push_back(dim);
  }
  const size_t count = op.out.size();
  Values inputs, initial;
  for (size_t i = 0; i < count; ++i) {
    op.make_contiguous(i, dims);
    initial.push_back(op.operands[count + i]);
    inputs.push_back(op.sizes.masked(op.operands[i], op.in[i], dims, initial.back()));
  }
  Values results = reduce_window(inputs, initial, window, op.region);
  for (size_t i = 0; i < count; ++i)
    results[i] = op.finish(cropped(results[i], bounds_of(op.out[i])), dims, i);
  return results;
}

Values pad_convolution(PaddedOp& op) {
  const int64_t rank = op.operands[0].rank() - 2;
  const auto& original = op.attributes<attr::Convolution>();
  const Groups& groups = original.groups;
  require((groups.batch == 1 || !varies(op.in[0][0])) &&
              (groups.batch * groups.features == 1 || !varies(op.in[1].back())) &&
              std::ranges::none_of(op.numbers(original.window.low), &Number::varies),
          "a convolution's groups and low edges may not vary");
  const Dims space = range(1, rank + 1);
  op.make_contiguous(0, space);
  op.make_contiguous(1, range(rank));
  // Each group of features has the kernel's padding.
  Axes axes = op.in[0];
  if (groups.features > 1 && varies(op.in[1][rank]))
    axes.back() = flattened({exact(groups.features), op.in[1][rank]});
  const Value x = op.sizes.masked(op.sizes.converted(op.operands[0], op.in[0], axes), axes,
                                  range(1, rank + 2), 0);
  const Value kernel = op.sizes.masked(op.operands[1], op.in[1], range(rank + 1), 0);

  Window window = original.window;
  window.sizes = pick(kernel.dims(), range(rank));
  const Dims bounds = bounds_of(op.out[0]);
  for (int64_t i = 0; i < rank; ++i) {
    if (varies(axes[i + 1]) || varies(op.in[1][i]) || varies(op.out[0][i + 1]))
      reach(window, i, x.size(i + 1), bounds[i + 1]);
  }
  return {op.finish(cropped(convolve(x, kernel, window, groups, op.dtype), bounds), space)};
}

Values pad_sort(PaddedOp& op) {
  const int64_t dim = op.attributes<attr::Sort>().dim;
  if (!varies(op.in[0][dim])) return {};
  for (size_t i = 0; i < op.in.size(); ++i) op.make_contiguous(i, {dim});
  Values inputs = op.operands;
  // The sort is stable, so the padding stays last.
  inputs[0] = op.sizes.masked(inputs[0], op.in[0], {dim}, highest(inputs[0].dtype()));
  Values results = sort(inputs, dim);
  for (size_t i = 0; i < results.size(); ++i) results[i] = op.finish(results[i], {dim}, i);
  return results;
}

Values pad_top_k(PaddedOp& op) {
  const int64_t last = op.operands[0].rank() - 1;
  op.make_contiguous(0, {last});
  // Floats are ordered by their bits, so this is below all others.
  const Value least = bitcast(scalar(i32, -1), f32);
  const Dims dims = bounds_of(op.out[0]);
  Value x = op.sizes.masked(op.operands[0], op.in[0], {last}, least);
  x = pad_dim(x, least, last, 0, std::max<int64_t>(dims[last] - x.size(last), 0));
  const Values best = top_k(x, dims[last]);
  return {op.finish(best[0], {last}, 0), op.finish(best[1], {last}, 1)};
}

}  // namespace systole::padding

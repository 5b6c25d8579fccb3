// Counting elements by bin.
#include <cmath>

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/index/sort.h"
#include "lowering/reduction/reduce.h"

namespace systole::lowering {
namespace {

using Ranges = std::optional<std::vector<double>>;

// The total weight in each bin, or without weights the count. A bin of -1 is none.
Value tally(const Value& bins, const Value& weights, int64_t size) {
  require(size <= INT32_MAX && bins.numel() <= INT32_MAX, "too many bins or elements");
  const Value each = weights.defined() ? flatten(weights) : full_like(bins, 1);
  if (size <= facts().longest_linear_search) {
    const Value hits = iota({size, 1}, 0) == bins;
    return weights.defined() ? fast_sum(select(hits, each, 0), {1})
                             : integer_sum(hits, {1}).to(i32);
  }
  return scatter(zeros({size}, each.dtype()), unsqueeze(bins, 1), each, {{0}}, std::plus<>());
}

void check_finite(const Value& low, const Value& high) {
  raise_if(~(is_finite(low) & is_finite(high)), ErrorKind::runtime,
           "the range of a histogram is not finite");
}

// The host has read the elements' range, and chosen `size` to hold it.
Value bincount(const Tensor& self, const Tensor& weights, int64_t size) {
  if (!weights.defined()) return tally(self.to(i32), {}, size).to(i64);
  return tally(self.to(i32), weights.to(weights.dtype() == f32 ? f32 : f64), size);
}

// Integers are accepted, as on CUDA, since mixtures of experts count their tokens with this.
Value histc(const Tensor& self, int64_t bins, const Tensor& min, const Tensor& max) {
  require(bins > 0 && self.dtype() != pred && !is_complex(self.dtype()), "no such histogram");
  guard(
      {min, max}, [](std::span<const double> ends) { return ends[0] > ends[1] ? 0.0 : 1.0; },
      "torch.histc: max must be larger than min");
  const DType wide = item_size(self.dtype()) == 8 ? f64 : f32;
  const Value x = flatten(self.to(wide));
  auto [low, high] = convert(wide, min, max);
  if (x.numel() > 0) {
    const Value from_data = low == high;
    low = select(from_data, amin(x, {0}), low);
    high = select(from_data, amax(x, {0}), high);
  }
  check_finite(low, high);
  const Value margin = (low == high).to(wide);
  low = low - margin;
  high = high + margin;
  const Value bin = minimum(((x - low) * bins / (high - low)).to(i32), bins - 1);
  return tally(select((x >= low) & (x <= high), bin, -1), {}, bins).to(self.dtype());
}

// One row for each point.
Value points_of(const Tensor& self, const Tensor& weight) {
  require(opmath(common_float({self, weight})) == self.dtype() && self.rank() >= 2,
          "a histogram needs rows of float32 or float64");
  const Dims batch = drop(self.dims(), {self.rank() - 1});
  require(!weight.defined() || weight.dims() == batch, "the weight has another shape");
  return reshape(self, {product(batch), self.size(-1)});
}

Value coordinate(const Value& points, int64_t axis) { return flatten(narrow(points, 1, axis, 1)); }

Values even_edges(const Tensor& self, const Dims& bins, const Ranges& ranges, const Tensor& weight,
                  Unused /*density*/) {
  const Value points = points_of(self, weight);
  require(std::ssize(bins) == points.size(1) && (!ranges || ranges->size() == 2 * bins.size()),
          "each coordinate needs its bins and its range");
  Values edges;
  for (int64_t axis = 0; axis < points.size(1); ++axis) {
    const int64_t count = bins[axis];
    require(count > 0 && count < INT32_MAX, "the number of bins is out of range");
    Value low = scalar(self.dtype(), 0), high = scalar(self.dtype(), 1);
    if (ranges) {
      const double from = (*ranges)[2 * axis], to = (*ranges)[2 * axis + 1];
      require(std::isfinite(from) && std::isfinite(to) && from <= to, "the range is not valid");
      low = scalar(self.dtype(), from);
      high = scalar(self.dtype(), to);
    } else if (points.numel() > 0) {
      low = amin(coordinate(points, axis), {0});
      high = amax(coordinate(points, axis), {0});
      check_finite(low, high);
    }
    const Value margin = (low == high).to(self.dtype()) / 2;
    low = low - margin;
    high = high + margin;
    // Each half counts from its own end, so that both ends are exact.
    const Value i = iota({count + 1}, 0, self.dtype()), step = (high - low) / count;
    edges.push_back(select(i < (count + 1) / 2, low + step * i, high - step * (count - i)));
  }
  return edges;
}

Value between_edges(const Tensor& self, const Tensors& edges, const Tensor& weight, bool density) {
  const Value points = points_of(self, weight);
  require(std::ssize(edges) == points.size(1) && !edges.empty(), "each coordinate needs its edges");
  Dims sizes;
  Value bin = scalar(i32, 0), inside = scalar(pred, 1), volume = scalar(self.dtype(), 1);
  for (const Tensor& edge : edges) {
    require(edge.rank() == 1 && edge.numel() > 1 && edge.dtype() == self.dtype(), "bad edges");
    const int64_t count = edge.numel() - 1;
    const Value x = coordinate(points, std::ssize(sizes)), starts = narrow(edge, 0, 0, count);
    inside = inside & (x >= narrow(edge, 0, 0, 1)) & (x <= narrow(edge, 0, count, 1));
    bin = bin * count + search_sorted(starts, x, std::greater<>()) - 1;
    volume = unsqueeze(volume, volume.rank()) * (narrow(edge, 0, 1, count) - starts);
    sizes.push_back(count);
  }
  const Value totals = tally(select(inside, bin, -1), weight, product(sizes)).to(self.dtype());
  return density ? reshape(totals / sum(totals, {0}), sizes) / volume : reshape(totals, sizes);
}

Value between_even_edges(const Tensor& self, const Dims& bins, const Ranges& ranges,
                         const Tensor& weight, bool density) {
  const Values edges = even_edges(self, bins, ranges, weight, {});
  return between_edges(self, {edges.begin(), edges.end()}, weight, density);
}

Values histogram(const Tensor& self, const Tensor& edges, const Tensor& weight, bool density) {
  return {between_edges(unsqueeze(flatten(self), 1), {edges},
                        weight.defined() ? flatten(weight) : Value(), density),
          edges};
}

Values even_histogram(const Tensor& self, int64_t bins, const Ranges& ranges, const Tensor& weight,
                      bool density) {
  return histogram(self, even_edges(unsqueeze(flatten(self), 1), {bins}, ranges, {}, {})[0], weight,
                   density);
}

const Lowerings lowerings{
    {"systole::bincount(Tensor self, Tensor? weights, int size) -> Tensor", bincount},
    {"histc", histc},
    {"histogram.bins_tensor", histogram},
    {"histogram.bin_ct", even_histogram},
    {"_histogramdd_bin_edges", even_edges},
    {"_histogramdd_from_bin_cts", between_even_edges},
    {"_histogramdd_from_bin_tensors", between_edges},
};

}  // namespace
}  // namespace systole::lowering

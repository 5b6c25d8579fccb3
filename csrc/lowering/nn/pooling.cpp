// Average pooling, plain and adaptive.
#include "lowering/nn/pooling.h"

#include <algorithm>
#include <numeric>

#include "lowering/core/lowering.h"
#include "lowering/core/strides.h"

namespace systole::lowering {
namespace {

// What each window's sum is divided by.
Value divisors(const Sliding& sliding, bool count_padding, std::optional<int64_t> chosen,
               DType dtype) {
  require(chosen != 0, "the divisor is zero");
  if (chosen || sliding.tiles()) return scalar(dtype, chosen.value_or(product(sliding.kernel)));
  Value count = scalar(i32, 1);
  for (int64_t i = 0; i < sliding.rank(); ++i) {
    const int64_t margin = count_padding ? sliding.padding[i] : 0;
    const Value start = iota(sliding.output, i) * sliding.stride[i] - sliding.padding[i];
    count = count * (minimum(start + sliding.kernel[i], sliding.input[i] + margin) -
                     maximum(start, -margin));
  }
  return count.to(dtype);
}

Sliding average_windows(const Tensor& self, int64_t rank, const Dims& kernel, const Dims& stride,
                        const Dims& padding, bool ceil_mode) {
  if (self.dtype() != i64) common_float({self});
  Sliding sliding = pooling_windows(self, rank, kernel, stride, padding, {1}, ceil_mode);
  require(rank < 3 || std::ranges::equal(sliding.kernel, sliding.input, std::less_equal<>()),
          "the kernel is larger than the input");
  return sliding;
}

template <int kRank>
Tensor average(const Tensor& self, const Dims& kernel, const Dims& stride, const Dims& padding,
               bool ceil_mode, bool count_padding, std::optional<int64_t> divisor) {
  const Sliding sliding = average_windows(self, kRank, kernel, stride, padding, ceil_mode);
  const Value sums = sum_windows(widen(self), sliding);
  return in_format_of(
      self, (sums / divisors(sliding, count_padding, divisor, sums.dtype())).to(self.dtype()));
}

template <int kRank>
Tensor average_backward(const Tensor& grad, const Tensor& self, const Dims& kernel,
                        const Dims& stride, const Dims& padding, bool ceil_mode, bool count_padding,
                        std::optional<int64_t> divisor) {
  const Sliding sliding = average_windows(self, kRank, kernel, stride, padding, ceil_mode);
  require(grad.type() == Type{self.dtype(), with_spatial(self, sliding.output)},
          "the gradient does not fit");
  const Value g = widen(grad), shares = g / divisors(sliding, count_padding, divisor, g.dtype());
  return in_format_of(self, spread_windows(shares, sliding).to(self.dtype()));
}

// `table` [output, window], lined up with those two dimensions of `like`.
Value along(const Value& table, const Value& like, int64_t dim) {
  return broadcast_in_dim(table, like.dims(), {dim, dim + 1});
}

template <int kRank>
Tensor adaptive_average(const Tensor& self, const Dims& output) {
  const Dims input = adaptive_input(self, kRank, output);
  Value x = widen(self);
  if (product(output) == 0) return zeros(with_spatial(self, output), self.dtype());
  if (const std::optional<Sliding> tiles = tiling(input, output))
    return in_format_of(self, (sum_windows(x, *tiles) / product(tiles->kernel)).to(self.dtype()));
  for (int64_t i = 0, dim = x.rank() - kRank; i < kRank; ++i, ++dim) {
    if (input[i] == output[i]) continue;
    const AdaptiveWindows windows(input[i], output[i]);
    x = take_slices(x, dim, windows.index);
    x = sum(select(along(windows.inside, x, dim), x, 0), {dim + 1});
    x = x / broadcast_in_dim(windows.length.to(x.dtype()), x.dims(), {dim});
  }
  return in_format_of(self, x.to(self.dtype()));
}

template <int kRank>
Tensor adaptive_average_backward(const Tensor& grad, const Tensor& self) {
  const Dims output = spatial_dims(grad, kRank), input = adaptive_input(self, kRank, output);
  require(grad.type() == Type{self.dtype(), with_spatial(self, output)} && product(output) > 0,
          "the gradient does not fit");
  Value g = widen(grad);
  if (const std::optional<Sliding> tiles = tiling(input, output))
    return in_format_of(self, spread_windows(g / product(tiles->kernel), *tiles).to(self.dtype()));
  for (int64_t i = 0, dim = g.rank() - kRank; i < kRank; ++i, ++dim) {
    if (input[i] == output[i]) continue;
    const AdaptiveWindows windows(input[i], output[i]);
    g = g / broadcast_in_dim(windows.length.to(g.dtype()), g.dims(), {dim});
    g = broadcast_to(unsqueeze(g, dim + 1), inserted(g.dims(), dim + 1, windows.index.size(1)));
    g = add_slices(select(along(windows.inside, g, dim), g, 0), dim, windows.index, input[i]);
  }
  return in_format_of(self, g.to(self.dtype()));
}

const Lowerings lowerings{
    {"avg_pool2d", average<2>},
    {"avg_pool3d", ordered<contiguous, average<3>>},
    {"avg_pool2d_backward", average_backward<2>},
    {"avg_pool3d_backward", ordered<contiguous, average_backward<3>>},
    {"_adaptive_avg_pool2d", adaptive_average<2>},
    {"_adaptive_avg_pool3d", ordered<contiguous, adaptive_average<3>>},
    {"adaptive_avg_pool2d.out", adaptive_average<2>},
    {"adaptive_avg_pool3d.out", ordered<contiguous, adaptive_average<3>>},
    {"_adaptive_avg_pool2d_backward", adaptive_average_backward<2>},
    {"_adaptive_avg_pool3d_backward", ordered<contiguous, adaptive_average_backward<3>>},
};

}  // namespace

Sliding pooling_windows(const Value& x, int64_t rank, const Dims& kernel, const Dims& stride,
                        const Dims& padding, const Dims& dilation, bool ceil_mode) {
  require_image(x, rank);
  Sliding sliding{spatial_dims(x, rank), kernel, stride.empty() ? kernel : stride, padding,
                  dilation};
  sliding.resolve(ceil_mode);
  for (int64_t i = 0; i < rank; ++i) {
    require(sliding.padding[i] <= sliding.kernel[i] / 2, "the padding exceeds half the kernel");
    // XLA visits every element of a window, even those in the padding.
    require(sliding.span(i) <= 4 * sliding.input[i] + 64,
            "the kernel is far larger than the input");
  }
  require(product(sliding.input) < INT32_MAX / 4, "the image is too large for 32-bit indices");
  return sliding;
}

AdaptiveWindows::AdaptiveWindows(int64_t input, int64_t output) {
  const int64_t common = std::gcd(input, output), from = input / common, to = output / common;
  require(from <= (INT32_MAX - to) / output, "the sizes are too large for 32-bit indices");
  const Dims dims{output, (from + 2 * to - 2) / to};
  const Value position = iota({output}, 0), start = position * from / to,
              end = ((position + 1) * from + (to - 1)) / to;
  const Value wanted = unsqueeze(start, 1) + iota(dims, 1), last = unsqueeze(end - 1, 1);
  index = minimum(wanted, last);
  inside = wanted <= last;
  length = end - start;
}

Dims adaptive_input(const Tensor& x, int64_t rank, const Dims& output) {
  require_image(x, rank);
  common_float({x});
  require(std::ssize(output) == rank && std::ranges::min(output) >= 0, "no such output size");
  return spatial_dims(x, rank);
}

}  // namespace systole::lowering

// Max pooling, plain, adaptive and fractional, and unpooling. An index counts through one channel.
#include <algorithm>

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/core/strides.h"
#include "lowering/index/scatter.h"
#include "lowering/nn/pooling.h"

namespace systole::lowering {
namespace {

// Of two (value, index) pairs: the first of equal maxima wins, but the last of several NaNs.
Values winner(const Values& a, const Values& b) {
  Value second = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]));
  if (is_float(a[0].dtype())) second = second | (is_nan(b[0]) & (~is_nan(a[0]) | (b[1] > a[1])));
  return {select(second, b[0], a[0]), select(second, b[1], a[1])};
}

Values no_winner(DType dtype) { return {lowest(dtype), highest(i32)}; }

Values with_indices(const Value& x, int64_t rank) {
  const Dims sizes = spatial_dims(x, rank);
  require(product(sizes) < INT32_MAX, "the image is too large for 32-bit indices");
  return {x, broadcast_to(flat_iota(sizes), x.dims())};
}

// A lone volume, which has no batch dimension, is channels-last if dimension 0 lies innermost.
Tensor in_pooled_format(const Tensor& self, int64_t rank, const Value& value) {
  if (rank != 3 || self.rank() != 4) return in_format_of(self, value);
  const Dims order{1, 2, 3, 0};
  Tensor volume = transpose(self, order);
  volume.strides = pick(self.strides, order);
  return is_contiguous(volume) && !is_contiguous(self) ? laid_out(value, order) : Tensor(value);
}

Tensors results(const Tensor& self, int64_t rank, const Values& best) {
  return {in_pooled_format(self, rank, best[0]), in_pooled_format(self, rank, best[1].to(i64))};
}

// The maxima are found apart, so that no indices are carried along where nothing reads them.
Values window_maxima(const Value& x, const Sliding& sliding) {
  const auto larger = [](const Values& a, const Values& b) {
    return Values{select((b[0] > a[0]) | is_nan(b[0]), b[0], a[0])};
  };
  return {forms().reduce_windows({x}, {lowest(x.dtype())}, sliding, larger)[0],
          forms().reduce_windows(with_indices(x, sliding.rank()), no_winner(x.dtype()), sliding,
                                 winner)[1]};
}

Value flat_channels(const Value& x, int64_t rank) {
  return reshape(x, join(pick(x.dims(), range(x.rank() - rank)), {product(spatial_dims(x, rank))}));
}

// Puts each of `values` where its index says, in zeros of the spatial `sizes`.
Value place(const Value& values, const Value& indices, const Dims& sizes, const Combiner& combine) {
  const int64_t rank = std::ssize(sizes);
  const Value empty = zeros(with_spatial(values, sizes), values.dtype());
  const Value at = checked_index(flat_channels(indices, rank), product(sizes), ErrorKind::runtime);
  return reshape(put_along(flat_channels(empty, rank), at.rank() - 1, at,
                           flat_channels(values, rank), combine),
                 empty.dims());
}

// The gradient without a scatter. The input is cut into blocks of one stride, each of which looks
// for its own indices in the few windows that reach it.
Value collect(const Value& grad, const Value& indices, const Sliding& sliding) {
  const int64_t rank = sliding.rank();
  // The channel goes last, where convolution has it.
  const int64_t last = grad.rank() - 1, channel = last - rank;
  const auto whole = [&](const Dims& sizes) {
    return join(join(pick(grad.dims(), range(channel)), sizes), {grad.size(channel)});
  };
  const auto padded = [&](const Value& x, const Dims& low, const Dims& high) {
    return pad(x, 0, for_all_dims(x, join(low, {0}), 0), for_all_dims(x, join(high, {0}), 0));
  };
  Dims blocks, reaching, before, after, full, low, high;
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t stride = sliding.stride[i], extent = sliding.padding[i] + sliding.input[i];
    blocks.push_back(divide_up(extent, stride));
    reaching.push_back(divide_up(sliding.span(i), stride));
    before.push_back(reaching[i] - 1);
    after.push_back(blocks[i] - sliding.output[i]);
    full.push_back(blocks[i] * stride);
    low.push_back(-sliding.padding[i]);
    high.push_back(extent - full[i]);
  }
  const Dims split = interleaved(blocks, sliding.stride);
  Value own = scalar(i32, 0);
  for (int64_t i = 0; i < rank; ++i) {
    own = own * sliding.input[i] + iota(split, 2 * i) * sliding.stride[i] + iota(split, 2 * i + 1) -
          sliding.padding[i];
  }
  own = unsqueeze(own, own.rank());
  const Value all_grads = padded(move_dim(grad, channel, last), before, after),
              all_indices = padded(move_dim(indices.to(i32), channel, last), before, after);
  const auto add_window = [&](const Value& window, const Values& total) {
    Values starts(grad.rank(), scalar(i32, 0));
    for (int64_t i = 0; i < rank; ++i)
      starts[channel + i] = window / row_major_strides(reaching)[i] % reaching[i];
    const auto shifted = [&](const Value& x) {
      return reshape(dynamic_slice(x, starts, whole(blocks)),
                     whole(interleaved(blocks, Dims(rank, 1))));
    };
    return Values{total[0] + select(shifted(all_indices) == own, shifted(all_grads), 0)};
  };
  Values total{zeros(whole(split), grad.dtype())};
  if (product(reaching) > kMostFused) {
    total = for_loop(product(reaching), total, add_window);
  } else {
    for (int64_t window : range(product(reaching))) total = add_window(scalar(i32, window), total);
  }
  return move_dim(padded(reshape(total[0], whole(full)), low, high), last, channel);
}

void require_gradient(const Tensor& grad, const Tensor& self, const Tensor& indices,
                      const Dims& output) {
  require(grad.type() == Type{common_float({self}), with_spatial(self, output)} &&
              indices.type() == Type{i64, grad.dims()},
          "the gradient or the indices do not fit");
}

template <int kRank>
Tensors max_pool(const Tensor& self, const Dims& kernel, const Dims& stride, const Dims& padding,
                 const Dims& dilation, bool ceil_mode) {
  if (self.dtype() != u8 && !is_signed_integer(self.dtype())) common_float({self});
  return results(self, kRank,
                 window_maxima(self, pooling_windows(self, kRank, kernel, stride, padding, dilation,
                                                     ceil_mode)));
}

template <int kRank>
Tensor max_pool_backward(const Tensor& grad, const Tensor& self, const Dims& kernel,
                         const Dims& stride, const Dims& padding, const Dims& dilation,
                         bool ceil_mode, const Tensor& indices) {
  const Sliding sliding =
      pooling_windows(self, kRank, kernel, stride, padding, dilation, ceil_mode);
  require_gradient(grad, self, indices, sliding.output);
  return in_pooled_format(self, kRank, collect(widen(grad), indices, sliding).to(self.dtype()));
}

template <int kRank>
Tensors adaptive_max(const Tensor& self, const Dims& output) {
  const Dims input = adaptive_input(self, kRank, output), dims = with_spatial(self, output);
  if (product(output) == 0) return {zeros(dims, self.dtype()), zeros(dims, i64)};
  if (const std::optional<Sliding> tiles = tiling(input, output))
    return results(self, kRank, window_maxima(self, *tiles));
  Values best = with_indices(self, kRank);
  for (int64_t i = 0, dim = self.rank() - kRank; i < kRank; ++i, ++dim) {
    if (input[i] == output[i]) continue;
    const Value index = AdaptiveWindows(input[i], output[i]).index;
    best = reduce({take_slices(best[0], dim, index), take_slices(best[1], dim, index)},
                  no_winner(self.dtype()), {dim + 1}, winner);
  }
  return results(self, kRank, best);
}

Tensor scatter_gradient(const Tensor& grad, const Tensor& self, const Tensor& indices,
                        const Dims& output) {
  require_gradient(grad, self, indices, output);
  const Dims input = spatial_dims(self, std::ssize(output));
  return in_format_of(self, place(widen(grad), indices, input, std::plus<>()).to(self.dtype()));
}

template <int kRank>
Tensor adaptive_max_backward(const Tensor& grad, const Tensor& self, const Tensor& indices) {
  const Dims output = spatial_dims(grad, kRank);
  require(product(output) > 0, "the gradient is empty");
  const std::optional<Sliding> tiles = tiling(adaptive_input(self, kRank, output), output);
  if (!tiles) return scatter_gradient(grad, self, indices, output);
  require_gradient(grad, self, indices, output);
  return in_format_of(self, collect(grad, indices, *tiles));
}

// Each channel has windows of its own, shifted by its random `samples` [batch, channel, kRank].
template <int kRank>
Tensors fractional_max(const Tensor& self, const Dims& kernel, const Dims& output,
                       const Tensor& samples) {
  const Dims input = adaptive_input(self, kRank, output);
  const int64_t batch = self.rank() == kRank + 2 ? self.size(0) : 1,
                channels = self.size(-kRank - 1);
  require(std::ssize(kernel) == kRank && samples.rank() == 3 && samples.size(1) == channels &&
              samples.size(2) == kRank && product(input) < INT32_MAX,
          "the kernel or the samples do not fit");
  common_float({self, samples});
  const Dims dims = join({batch, channels}, join(output, kernel));
  Value index = scalar(i32, 0);
  for (int64_t i = 0; i < kRank; ++i) {
    require(kernel[i] > 0 && kernel[i] <= input[i] && output[i] > 0 &&
                output[i] <= input[i] - kernel[i] + (kRank == 2 ? 1 : 0),
            "the kernel is too large");
    const int64_t last = input[i] - kernel[i];
    const Value sample = narrow(narrow(samples, 0, 0, batch), 2, kRank == 2 ? 1 - i : i, 1),
                position = iota({output[i]}, 0);
    // The CPU computes this in the input's own precision.
    const Value step =
        scalar(self.dtype(), static_cast<double>(last) /
                                 static_cast<double>(std::max<int64_t>(output[i] - 1, 1)));
    const Value start =
        ((position.to(self.dtype()) + sample) * step).to(i32) - (sample * step).to(i32);
    const Value starts = select(position == output[i] - 1, last, start);
    raise_if((starts < 0) | (starts > last), ErrorKind::runtime,
             "fractional max pooling needs random samples in [0, 1)");
    index = index * input[i] + broadcast_in_dim(starts, dims, {0, 1, 2 + i}) +
            iota(dims, 2 + kRank + i);
  }
  const Value values = take_along(reshape(self, {batch, channels, product(input)}), 2,
                                  flat_channels(index, kRank + kRank));
  const Values best = reduce({reshape(values, dims), index}, no_winner(self.dtype()),
                             range(2 + kRank, std::ssize(dims)), winner);
  const Dims shape = with_spatial(self, output);
  return {reshape(best[0], shape), reshape(best[1].to(i64), shape)};
}

template <int kRank>
Value fractional_max_backward(const Tensor& grad, const Tensor& self, Unused /*kernel*/,
                              const Dims& output, const Tensor& indices) {
  adaptive_input(self, kRank, output);
  return scatter_gradient(grad, self, indices, output);
}

template <int kRank>
Value unpooled(const Tensor& self, const Tensor& indices, const Dims& output) {
  adaptive_input(self, kRank, output);
  require(indices.type() == Type{i64, self.dims()}, "the indices do not fit");
  return place(self, indices, output, nullptr);
}

Tensor unpool2d(const Tensor& self, const Tensor& indices, const Dims& output) {
  return in_format_of(self, unpooled<2>(self, indices, output));
}

Value unpool3d(const Tensor& self, const Tensor& indices, const Dims& output, const Dims& stride,
               const Dims& padding) {
  require(stride.size() == 3 && padding.size() == 3 && std::ranges::min(stride) > 0,
          "the stride or the padding does not fit");
  return unpooled<3>(self, indices, output);
}

const Lowerings lowerings{
    {"max_pool2d_with_indices", max_pool<2>},
    {"max_pool3d_with_indices", max_pool<3>},
    {"max_pool2d_with_indices_backward", max_pool_backward<2>},
    {"max_pool3d_with_indices_backward", max_pool_backward<3>},
    {"adaptive_max_pool2d", adaptive_max<2>},
    {"adaptive_max_pool3d", ordered<contiguous, adaptive_max<3>>},
    {"adaptive_max_pool2d_backward", adaptive_max_backward<2>},
    {"adaptive_max_pool3d_backward", ordered<contiguous, adaptive_max_backward<3>>},
    {"fractional_max_pool2d", fractional_max<2>},
    {"fractional_max_pool3d", fractional_max<3>},
    {"fractional_max_pool2d_backward", fractional_max_backward<2>},
    {"fractional_max_pool3d_backward", fractional_max_backward<3>},
    {"max_unpool2d", unpool2d},
    {"max_unpool3d", unpool3d},
};

}  // namespace
}  // namespace systole::lowering

// Resizing images, one dimension at a time. Whole slices are gathered: a matrix of weights would
// carry one NaN or infinity across its row.
#include <algorithm>

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/core/strides.h"
#include "lowering/nn/filters.h"
#include "lowering/nn/spatial.h"

namespace systole::lowering {
namespace {

using Scale = std::optional<double>;
using Resizings = std::vector<Resizing>;

Resizings checked_resizings(Filter filter, const Dims& image, const Dims& output,
                            bool align_corners, const std::vector<Scale>& scales) {
  require(image.size() == scales.size() + 2 && output.size() == scales.size() && image[1] > 0,
          "cannot resize ", to_string(image), " to ", to_string(output));
  Resizings resizings;
  for (size_t i = 0; i < scales.size(); ++i) {
    require(std::min(image[i + 2], output[i]) > 0 && std::max(image[i + 2], output[i]) < INT32_MAX,
            "cannot resize ", to_string(image), " to ", to_string(output));
    resizings.push_back({filter, image[i + 2], output[i], align_corners, scales[i]});
  }
  return resizings;
}

bool is_identity(const Resizing& resizing) {
  return resizing.input == resizing.output &&
         (resizing.step() == 1 || (!resizing.picks_nearest() && resizing.filter != Filter::cubic));
}

// The tiles of the output, if each only repeats one input.
std::optional<Sliding> repeats(const Resizings& resizings) {
  // From some larger factors on, float32 rounds an output into the tile before.
  constexpr int64_t kLargestExact = 8;
  Dims input, output;
  for (const Resizing& resizing : resizings) {
    const int64_t factor = resizing.output / resizing.input;
    if (!resizing.picks_nearest() || factor == 0 || factor > kLargestExact ||
        resizing.step() != 1 / static_cast<double>(factor)) {
      return std::nullopt;
    }
    input.push_back(resizing.input);
    output.push_back(resizing.output);
  }
  return tiling(output, input);
}

// `x` has the dimensions [output, tap] at `dim`.
Value weighted(const Value& x, int64_t dim, const Taps& taps) {
  const auto along = [&](const Value& table) {
    return broadcast_in_dim(table, x.dims(), {dim, dim + 1});
  };
  const Value terms = x * along(taps.weight);
  return taps.used.defined() ? select(along(taps.used), terms, 0) : terms;
}

// A fixed number of taps are added one by one, which makes one loop.
Value filtered(const Value& x, int64_t dim, const Taps& taps) {
  if (taps.used.defined())
    return sum(weighted(take_slices(x, dim, taps.index), dim, taps), {dim + 1});
  const Value weights = materialized(taps.weight);
  Value total;
  for (int64_t tap = 0; tap < taps.index.size(1); ++tap) {
    const auto column = [&](const Value& table) { return squeeze(narrow(table, 1, tap, 1), 1); };
    const Value taken = take_slices(x, dim, column(taps.index));
    const Value term = taken * broadcast_in_dim(column(weights), taken.dims(), {dim});
    total = tap == 0 ? term : total + term;
  }
  return total;
}

// The work is done in the order that the image has in memory.
int64_t channel_place(const Tensor& image) {
  return image.memory_order().back() == 1 ? image.rank() - 1 : 1;
}

// Bytes are resized as Pillow does it, with weights in 16-bit fixed point.
Value resize_bytes(const Value& x, int64_t dim, const Resizing& resizing) {
  Taps taps = taps_of(resizing, facts().has_ieee_float64 ? f64 : f32);
  if (!taps.used.defined()) {
    // The taps that an edge folds onto one input are rounded as one.
    const Value same = unsqueeze(taps.index, 2) == unsqueeze(taps.index, 1);
    const Value repeated = amax(same & (iota(same.dims(), 2) < iota(same.dims(), 1)), {2});
    taps.weight = select(repeated, 0, sum(select(same, unsqueeze(taps.weight, 1), 0), {2}));
  }
  constexpr int64_t kMostBits = 22, kLimit = 1 << 15;
  const DType real = taps.weight.dtype();
  const Value scaled = amax(taps.weight, {0, 1}) * (2 << iota({kMostBits}, 0)).to(real);
  const Value bits = sum((scaled + 0.5 < kLimit).to(i32), {0}), one = 1 << bits;
  taps.weight = (taps.weight * one.to(real) + 0.5 * sign(taps.weight)).to(i32);
  const Value total = sum(weighted(take_slices(x, dim, taps.index).to(i32), dim, taps), {dim + 1});
  return clamp((total + (one >> 1)) >> bits, 0, UINT8_MAX).to(u8);
}

Tensor resize(const Tensor& self, const Resizings& resizings) {
  const bool nearest = resizings[0].picks_nearest();
  if (self.dtype() != u8 || (!nearest && resizings.size() != 2)) common_float({self});
  if (const std::optional<Sliding> tiles = repeats(resizings))
    return in_format_of(self, spread_windows(self, *tiles));
  const int64_t channel = channel_place(self), first = channel == 1 ? 2 : 1;
  Value x = move_dim(nearest ? Value(self) : widen(self), 1, channel);
  for (int64_t dim = first + std::ssize(resizings) - 1; dim >= first; --dim) {
    const Resizing& resizing = resizings[dim - first];
    if (is_identity(resizing)) continue;
    if (x.dtype() == u8 && !nearest) {
      if (resizing.input != resizing.output) x = resize_bytes(x, dim, resizing);
      continue;
    }
    const Taps taps = taps_of(resizing, x.dtype());
    x = nearest ? take_slices(x, dim, taps.index) : filtered(x, dim, taps);
  }
  return in_format_of(self, move_dim(x.to(self.dtype()), channel, 1));
}

Tensor resize_backward(const Tensor& grad, const Dims& image, const Dims& output,
                       const Resizings& resizings) {
  const DType dtype = common_float({grad});
  require(grad.dims() == join({image[0], image[1]}, output), "the gradient does not fit");
  Value g = widen(grad);
  if (const std::optional<Sliding> tiles = repeats(resizings))
    return in_format_of(grad, sum_windows(g, *tiles).to(dtype));
  const int64_t channel = channel_place(grad), first = channel == 1 ? 2 : 1;
  g = move_dim(g, 1, channel);
  for (int64_t dim = first; dim < first + std::ssize(resizings); ++dim) {
    const Resizing& resizing = resizings[dim - first];
    if (is_identity(resizing)) continue;
    const Taps taps = taps_of(resizing, g.dtype());
    if (!resizing.picks_nearest()) {
      const Dims dims = inserted(g.dims(), dim + 1, taps.index.size(1));
      g = weighted(broadcast_to(unsqueeze(g, dim + 1), dims), dim, taps);
    }
    g = add_slices(g, dim, taps.index, resizing.input);
  }
  return in_format_of(grad, move_dim(g.to(dtype), channel, 1));
}

// The schemas take one scale for each spatial dimension.
template <Filter kFilter, class... Scales>
struct Smooth {
  static Tensor forward(const Tensor& self, const Dims& output, bool align_corners,
                        Scales... scales) {
    return resize(self,
                  checked_resizings(kFilter, self.dims(), output, align_corners, {scales...}));
  }
  static Tensor backward(const Tensor& grad, const Dims& output, const Dims& image,
                         bool align_corners, Scales... scales) {
    return resize_backward(grad, image, output,
                           checked_resizings(kFilter, image, output, align_corners, {scales...}));
  }
};

template <Filter kFilter, class... Scales>
struct Nearest {
  static Tensor forward(const Tensor& self, const Dims& output, Scales... scales) {
    return Smooth<kFilter, Scales...>::forward(self, output, false, scales...);
  }
  static Tensor backward(const Tensor& grad, const Dims& output, const Dims& image,
                         Scales... scales) {
    return Smooth<kFilter, Scales...>::backward(grad, output, image, false, scales...);
  }
};

template <class Op>
Lowerings with_backward(const char* forward, const char* backward) {
  return {{forward, Op::forward}, {backward, Op::backward}};
}

template <class Op>
Lowerings with_contiguous_backward(const char* forward, const char* backward) {
  return {{forward, Op::forward}, {backward, ordered<contiguous, Op::backward>}};
}

using enum Filter;

[[maybe_unused]] const std::array lowerings{
    with_backward<Nearest<nearest, Scale>>("upsample_nearest1d", "upsample_nearest1d_backward"),
    with_backward<Nearest<nearest, Scale, Scale>>("upsample_nearest2d",
                                                  "upsample_nearest2d_backward"),
    with_contiguous_backward<Nearest<nearest, Scale, Scale, Scale>>("upsample_nearest3d",
                                                                    "upsample_nearest3d_backward"),
    with_backward<Nearest<nearest_exact, Scale>>("_upsample_nearest_exact1d",
                                                 "_upsample_nearest_exact1d_backward"),
    with_backward<Nearest<nearest_exact, Scale, Scale>>("_upsample_nearest_exact2d",
                                                        "_upsample_nearest_exact2d_backward"),
    with_contiguous_backward<Nearest<nearest_exact, Scale, Scale, Scale>>(
        "_upsample_nearest_exact3d", "_upsample_nearest_exact3d_backward"),
    with_backward<Smooth<linear, Scale>>("upsample_linear1d", "upsample_linear1d_backward"),
    with_backward<Smooth<linear, Scale, Scale>>("upsample_bilinear2d",
                                                "upsample_bilinear2d_backward"),
    with_backward<Smooth<linear, Scale, Scale, Scale>>("upsample_trilinear3d",
                                                       "upsample_trilinear3d_backward"),
    with_contiguous_backward<Smooth<cubic, Scale, Scale>>("upsample_bicubic2d",
                                                          "upsample_bicubic2d_backward"),
    with_backward<Smooth<antialiased_linear, Scale, Scale>>("_upsample_bilinear2d_aa",
                                                            "_upsample_bilinear2d_aa_backward"),
    with_backward<Smooth<antialiased_cubic, Scale, Scale>>("_upsample_bicubic2d_aa",
                                                           "_upsample_bicubic2d_aa_backward"),
    with_backward<Smooth<antialiased_lanczos, Scale, Scale>>("_upsample_lanczos2d_aa",
                                                             "_upsample_lanczos2d_aa_backward"),
};

}  // namespace
}  // namespace systole::lowering

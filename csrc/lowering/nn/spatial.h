#pragma once

#include "lowering/core/tensor.h"

// What the ops on images share. An image is [batch, channel, space...], and most ops let the batch
// be left out. A list with an entry for each spatial dimension applies to the last dimensions.
namespace systole::lowering {

// Fails unless `x` has `rank` spatial dimensions and, the batch aside, is not empty.
void require_image(const Value& x, int64_t rank);
Dims spatial_dims(const Value& x, int64_t rank);
// The shape of `x` with other spatial sizes.
Dims with_spatial(const Value& x, const Dims& sizes);
// An argument with one entry for each spatial dimension, or one for all.
Dims per_dim(const Dims& list, int64_t rank);
// `list`, led by as many `fill`s as make it one entry for each dimension of `x`.
Dims for_all_dims(const Value& x, const Dims& list, int64_t fill);
// [a0, b0, a1, b1, ...]
Dims interleaved(const Dims& a, const Dims& b);

// Up to this many terms are written out, so that they fuse into one pass over the image.
inline constexpr int64_t kMostFused = 9;

// How a kernel slides over the spatial dimensions.
struct Sliding {
  // With an empty `output`, there are as many windows as fit; `ceil_mode` admits a partial one.
  void resolve(bool ceil_mode = false);

  int64_t rank() const { return std::ssize(input); }
  int64_t span(int64_t i) const { return (kernel[i] - 1) * dilation[i] + 1; }
  // How far the last window reaches beyond the input. Negative if it stops short.
  Dims overhang() const;
  // Whether the windows lie side by side, inside the input.
  bool tiles() const;

  Dims input, kernel, stride, padding, dilation, output;
};

// The windows that tile `input` into `output`, if its sizes are multiples.
std::optional<Sliding> tiling(const Dims& input, const Dims& output);

Value sum_windows(const Value& x, const Sliding& sliding);
// Its transpose: adds each element to all of its window. The kernel may not be dilated.
Value spread_windows(const Value& x, const Sliding& sliding);

// Whole slices of `x`: the dimensions of `index` take the place of `dim`.
Value take_slices(const Value& x, int64_t dim, const Value& index);
// Its transpose: sums the slices into a dimension of `size`.
Value add_slices(const Value& slices, int64_t dim, const Value& index, int64_t size);

}  // namespace systole::lowering

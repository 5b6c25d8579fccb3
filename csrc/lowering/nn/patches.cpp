// Between an image and the columns of its patches: `unfold` and `fold`.
#include "lowering/core/lowering.h"
#include "lowering/nn/spatial.h"

namespace systole::lowering {
namespace {

Sliding patches(const Tensor& self, const Dims& image, const Dims& kernel, const Dims& dilation,
                const Dims& padding, const Dims& stride) {
  if (self.dtype() != pred) common_float({self}, true);
  for (const Dims& list : {image, kernel, dilation, padding, stride})
    require(list.size() == 2, "expected two numbers");
  Sliding sliding{image, kernel, stride, padding, dilation};
  sliding.resolve();
  for (int64_t i = 0; i < 2; ++i)
    require(image[i] >= 0 && image[i] < INT32_MAX - 2 * padding[i], "no such image size");
  return sliding;
}

// [kernel, output]: where each patch's elements lie along spatial dimension `i`, padding included.
Value positions(const Sliding& sliding, int64_t i) {
  const Dims dims{sliding.kernel[i], sliding.output[i]};
  return iota(dims, 0) * sliding.dilation[i] + iota(dims, 1) * sliding.stride[i];
}

// [..., kernel 0, output 0, kernel 1, output 1] <-> [..., kernel 0, kernel 1, output 0, output 1]
Value regrouped(const Value& x) { return move_dim(x, x.rank() - 2, x.rank() - 3); }

Value to_columns(const Tensor& self, const Dims& kernel, const Dims& dilation, const Dims& padding,
                 const Dims& stride) {
  require_image(self, 2);
  const Sliding sliding = patches(self, spatial_dims(self, 2), kernel, dilation, padding, stride);
  Value x = self;
  for (int64_t i = 1, dim = self.rank() - 1; i >= 0; --i, --dim)
    x = take_slices(pad_dim(x, 0, dim, padding[i], padding[i]), dim, positions(sliding, i));
  return reshape(regrouped(x), join(pick(self.dims(), range(self.rank() - 3)),
                                    {self.size(-3) * product(kernel), product(sliding.output)}));
}

Value to_image(const Tensor& self, const Dims& image, const Dims& kernel, const Dims& dilation,
               const Dims& padding, const Dims& stride) {
  require_image(self, 1);
  const Sliding sliding = patches(self, image, kernel, dilation, padding, stride);
  require(self.size(-2) % product(kernel) == 0 && self.size(-1) == product(sliding.output),
          "the columns do not fit the image");
  const Dims split = join({self.size(-2) / product(kernel)}, join(kernel, sliding.output));
  Value x = regrouped(reshape(widen(self), join(pick(self.dims(), range(self.rank() - 2)), split)));
  for (int64_t i = 0, dim = self.rank() - 1; i < 2; ++i, ++dim) {
    x = add_slices(x, dim, positions(sliding, i), image[i] + 2 * padding[i]);
    x = narrow(x, dim, padding[i], image[i]);
  }
  return x.to(self.dtype());
}

Tensor channel_shuffle(const Tensor& self, int64_t groups) {
  require(self.rank() > 2 && groups > 0 && self.size(1) % groups == 0,
          "the channels do not divide into groups");
  const Dims split = inserted(with(self.dims(), 1, self.size(1) / groups), 1, groups);
  return in_format_of(self, reshape(move_dim(reshape(self, split), 1, 2), self.dims()));
}

const Lowerings lowerings{
    {"im2col", to_columns},
    {"col2im", to_image},
    {"channel_shuffle", channel_shuffle},
};

}  // namespace
}  // namespace systole::lowering

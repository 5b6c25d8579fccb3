// Convolution. The formulas see images as [batch, space..., channel] and kernels as
// [space..., in, out], the only layout that XLA's CPU kernels take. A TPU picks its own.
#include "hlo/convolution.h"

#include <algorithm>

#include "lowering/core/loops.h"
#include "lowering/core/lowering.h"
#include "lowering/linalg/matmul.h"
#include "lowering/nn/spatial.h"

namespace systole::lowering {
namespace {

Dims around(int64_t first, const Dims& middle, int64_t last) {
  return join(join({first}, middle), {last});
}

// So many shifted copies of an image are written out at most.
constexpr int64_t kMostTaps = 49;

// The CPU convolves one group at a time. With one channel in each, a short sum of shifted images is
// many times faster.
bool is_depthwise(int64_t in, int64_t out, int64_t groups, const Dims& kernel) {
  return target() == Target::cpu && groups > 1 && in == 1 && out == groups &&
         product(kernel) <= kMostTaps;
}

Values shifts(const Value& x, const Dims& kernel, Window window) {
  window.sizes = kernel;
  return window_elements(widen(x), 0, 1, window);
}

// XLA exchanges an image with a kernel that is larger, and its CPU backend has no fast code for
// what comes of that. So such an image is padded first.
Value convolve_as_given(const Value& x, const Value& kernel, Window window, Groups groups) {
  const Dims space = range(1, x.rank() - 1);
  window.sizes = pick(kernel.dims(), range(x.rank() - 2));
  if (target() != Target::cpu || product(pick(x.dims(), space)) >= product(window.sizes))
    return convolve(x, kernel, window, groups, opmath(x.dtype()));
  window.resolve(pick(x.dims(), space));
  Dims gaps = window.input_dilations;
  for (int64_t& gap : gaps) --gap;
  const Value padded =
      pad(x, 0, around(0, window.low, 0), around(0, window.high, 0), around(0, gaps, 0));
  return convolve(kept(padded), kernel, {.strides = window.strides, .dilations = window.dilations},
                  groups, opmath(x.dtype()));
}

Value run(const Value& x, const Value& kernel, const Window& window, Groups groups) {
  const Dims sizes = pick(kernel.dims(), range(kernel.rank() - 2));
  if (!is_depthwise(kernel.size(-2), kernel.size(-1), groups.features, sizes))
    return convolve_as_given(x, kernel, window, groups);
  const Value taps = reshape(widen(kernel), {product(sizes), groups.features});
  const Values shifted = shifts(x, sizes, window);
  Value total = zeros_like(shifted[0]);
  for (int64_t i = 0; i < taps.size(0); ++i) total = total + shifted[i] * narrow(taps, 0, i, 1);
  return total;
}

// A convolution from an input to an output, and its two transposes. What PyTorch calls a transposed
// convolution runs the same three with the roles of input and output exchanged.
class Convolution {
 public:
  Convolution(Sliding sliding, int64_t groups) : sliding_(std::move(sliding)), groups_(groups) {
    sliding_.resolve();
  }

  const Sliding& sliding() const { return sliding_; }

  Value output(const Value& input, const Value& kernel) const {
    if (has_large_kernel(input, kernel.size(-1))) {
      return reshape(contract(patches(input), as_matrix(kernel), {{1}, {1}}),
                     around(input.size(0), sliding_.output, kernel.size(-1)));
    }
    return run(input, kernel, window(sliding_.stride, sliding_.dilation), {.features = groups_});
  }

  Value input(const Value& output, const Value& kernel) const {
    const int64_t rank = sliding_.rank();
    if (has_large_kernel(output, output.size(-1))) return input_by_patches(output, kernel);
    if (target() == Target::cpu && groups_ == 1 && product(sliding_.stride) > 1 &&
        sliding_.dilation == Dims(rank, 1)) {
      return input_by_phase(output, kernel);
    }
    const int64_t in = kernel.size(-2), out = kernel.size(-1) / groups_;
    const Value exchanged = transpose(reshape(kernel, join(sliding_.kernel, {in, groups_, out})),
                                      join(range(rank), {rank + 2, rank + 1, rank}));
    Window window{.dilations = sliding_.dilation, .input_dilations = sliding_.stride};
    const Dims overhang = sliding_.overhang();
    for (int64_t i = 0; i < rank; ++i) {
      window.low.push_back(sliding_.span(i) - 1 - sliding_.padding[i]);
      window.high.push_back(sliding_.span(i) - 1 - overhang[i]);
    }
    return run(output,
               reverse(reshape(exchanged, join(sliding_.kernel, {out, groups_ * in})), range(rank)),
               window, {.features = groups_});
  }

  // The batch is what is summed over, so it changes places with the channels.
  Value kernel(const Value& input, const Value& output) const {
    const int64_t rank = sliding_.rank(), batch = input.size(0), in = input.size(-1) / groups_;
    const Window steps = window(sliding_.dilation, sliding_.stride);
    const Value taps = move_dim(output, 0, rank);
    if (target() != Target::cpu) {
      const Value x = transpose(input, around(rank + 1, range(1, rank + 1), 0));
      return move_dim(run(x, taps, steps, {.batch = groups_}), 0, rank);
    }
    if (has_large_kernel(output, output.size(-1))) {
      const Value matrix = contract(as_rows(output), patches(input), {{0}, {0}});
      return transpose(reshape(matrix, join({output.size(-1), in}, sliding_.kernel)),
                       join(range(2, rank + 2), {1, 0}));
    }
    if (groups_ == 1 && product(sliding_.kernel) == 1) {
      const Value x = shifts(input, sliding_.kernel, window(sliding_.stride, sliding_.dilation))[0];
      return reshape(dot_general(x, widen(output), {range(rank + 1), range(rank + 1)}, x.dtype()),
                     join(sliding_.kernel, {in, output.size(-1)}));
    }
    if (is_depthwise(in, output.size(-1), groups_, sliding_.kernel)) {
      Values sums;
      for (const Value& x :
           shifts(input, sliding_.kernel, window(sliding_.stride, sliding_.dilation)))
        sums.push_back(sum(x * widen(output), range(rank + 1)));
      return reshape(concatenate(sums, 0), join(sliding_.kernel, {1, groups_}));
    }
    // The CPU has no fast kernel for groups in the batch, so they go with the features.
    const Value x = transpose(reshape(input, join({batch}, join(sliding_.input, {groups_, in}))),
                              around(rank + 2, range(1, rank + 2), 0));
    return move_dim(run(reshape(x, around(in, sliding_.input, groups_ * batch)), taps, steps,
                        {.features = groups_}),
                    0, rank);
  }

 private:
  Window window(const Dims& strides, const Dims& dilations) const {
    Dims high = sliding_.overhang();
    // A remainder too short for another step needs no cropping.
    for (size_t i = 0; i < high.size(); ++i) {
      if (high[i] < 0 && high[i] > -strides[i]) high[i] = 0;
    }
    return {.strides = strides, .low = sliding_.padding, .high = high, .dilations = dilations};
  }

  // Where the kernel outweighs the image's patches, the CPU is faster at multiplying those with it
  // as PyTorch stores it, than at moving it into another order.
  bool has_large_kernel(const Value& image, int64_t out) const {
    return target() == Target::cpu && groups_ == 1 && is_float(image.dtype()) &&
           image.numel() > 0 && product(sliding_.kernel) <= kMostTaps &&
           image.size(0) * product(sliding_.output) < out;
  }
  static Value as_rows(const Value& x) {
    return reshape(widen(x), {x.numel() / x.size(-1), x.size(-1)});
  }
  // [out, in * taps]
  Value as_matrix(const Value& kernel) const {
    const int64_t rank = sliding_.rank(), out = kernel.size(-1);
    return reshape(transpose(widen(kernel), join({rank + 1, rank}, range(rank))),
                   {out, kernel.numel() / out});
  }
  // [batch * positions, in * taps]
  Value patches(const Value& input) const {
    Values taps = shifts(input, sliding_.kernel, window(sliding_.stride, sliding_.dilation));
    for (Value& tap : taps) tap = flatten(tap);
    const int64_t rows = input.size(0) * product(sliding_.output);
    const Value all = transpose(kept(stack(taps, 0)), {1, 0});
    return kept(reshape(all, {rows, all.numel() / rows}));
  }
  Value input_by_patches(const Value& output, const Value& kernel) const {
    const Dims places = row_major_strides(sliding_.kernel);
    const Dims dims = around(output.size(0), sliding_.output, kernel.size(-2));
    const Value by_patch = contract(as_rows(output), as_matrix(kernel), {{1}, {0}});
    const Value by_tap =
        kept(transpose(reshape(by_patch, {product(dims), product(sliding_.kernel)}), {1, 0}));
    Value total = zeros(around(dims[0], sliding_.input, dims.back()), by_tap.dtype());
    for (int64_t tap = 0; tap < by_tap.size(0); ++tap) {
      Dims low, high, gaps;
      for (int64_t i = 0; i < sliding_.rank(); ++i) {
        low.push_back(tap / places[i] % sliding_.kernel[i] * sliding_.dilation[i] -
                      sliding_.padding[i]);
        high.push_back(sliding_.input[i] - low[i] - (sliding_.output[i] - 1) * sliding_.stride[i] -
                       1);
        gaps.push_back(sliding_.stride[i] - 1);
      }
      total = total + pad(reshape(narrow(by_tap, 0, tap, 1), dims), 0, around(0, low, 0),
                          around(0, high, 0), around(0, gaps, 0));
    }
    return total;
  }

  // A CPU multiplies by the zeros that a stride puts between elements. So each phase of the stride
  // becomes channels of its own, computed from just the taps that reach it.
  Value input_by_phase(const Value& output, const Value& kernel) const {
    const int64_t rank = sliding_.rank(), batch = output.size(0), in = kernel.size(-2),
                  out = kernel.size(-1);
    Dims taps, phases, filler, margin, steps, unreached, full, low, high, tap_dims, phase_dims;
    for (int64_t i = 0; i < rank; ++i) {
      const int64_t size = sliding_.kernel[i], stride = sliding_.stride[i];
      taps.push_back((size + stride - 1) / stride);
      phases.push_back(std::min(size, stride));
      filler.push_back(taps[i] * phases[i] - size);
      margin.push_back(taps[i] - 1);
      steps.push_back(sliding_.output[i] + margin[i]);
      unreached.push_back(stride - phases[i]);
      full.push_back(steps[i] * stride);
      low.push_back(-sliding_.padding[i]);
      high.push_back(sliding_.input[i] + sliding_.padding[i] - full[i]);
      tap_dims.push_back(2 * i);
      phase_dims.push_back(2 * i + 1);
    }
    Value split = reshape(pad(kernel, 0, Dims(rank + 2), join(filler, {0, 0})),
                          join(interleaved(taps, phases), {in, out}));
    split = transpose(split, join(tap_dims, around(2 * rank + 1, phase_dims, 2 * rank)));
    split = reverse(reshape(split, join(taps, {out, product(phases) * in})), range(rank));

    Value x = run(output, split, {.low = margin, .high = margin}, {});
    x = transpose(
        reshape(x, around(batch, join(steps, phases), in)),
        around(0, interleaved(range(1, rank + 1), range(rank + 1, 2 * rank + 1)), 2 * rank + 1));
    x = pad(x, 0, Dims(x.rank()), around(0, interleaved(Dims(rank), unreached), 0));
    return pad(reshape(x, around(batch, full, in)), 0, around(0, low, 0), around(0, high, 0));
  }

  Sliding sliding_;
  int64_t groups_;
};

Convolution checked_convolution(const Tensor& input, const Tensor& weight, const Dims& stride,
                                const Dims& padding, const Dims& dilation, bool transposed,
                                const Dims& output_padding, int64_t groups) {
  const int64_t rank = input.rank() - 2;
  require(rank >= 1 && rank <= 3 && weight.rank() == input.rank() && weight.numel() > 0 &&
              groups > 0 && weight.size(0) % groups == 0 && weight.dtype() == input.dtype() &&
              input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups),
          "cannot convolve ", input.type(), " with ", weight.type());
  const DType dtype = input.dtype();
  const bool plain = !transposed && per_dim(dilation, rank) == Dims(rank, 1);
  require((is_float(dtype) && !is_float8(dtype)) || (dtype == i64 && target() == Target::cpu) ||
              (plain && dtype >= u8 && dtype <= i32 && target() != Target::gpu),
          "there is no convolution of ", dtype);
  Sliding sliding{spatial_dims(input, rank), spatial_dims(weight, rank), stride, padding, dilation};
  if (transposed) {
    sliding.output = sliding.input;
    sliding.resolve();
    const Dims overhang = sliding.overhang(), extra = per_dim(output_padding, rank);
    for (int64_t i = 0; i < rank; ++i) {
      require(extra[i] >= 0 && extra[i] < std::max(per_dim(stride, rank)[i], sliding.dilation[i]),
              "the output padding must be smaller than the stride or the dilation");
      sliding.input[i] += overhang[i] - sliding.padding[i] + extra[i];
      require(sliding.input[i] > 0, "the output would be empty");
    }
  }
  return {sliding, groups};
}

Value operand(const Value& x) { return is_integer(x.dtype()) && x.dtype() != i64 ? x.to(i32) : x; }
Value as_image(const Value& x) { return move_dim(operand(x), 1, x.rank() - 1); }
Dims kernel_order(const Value& weight) { return join(range(2, weight.rank()), {1, 0}); }
Value as_kernel(const Value& weight) { return transpose(operand(weight), kernel_order(weight)); }

// Results are channels-last if either operand is.
Tensor result(const Value& value, const Tensor& input, const Tensor& weight) {
  const Tensor like_input = in_format_of(input, value.to(input.dtype()));
  return like_input.layout.empty() ? in_format_of(weight, like_input) : like_input;
}

Tensor convolution(const Tensor& input, const Tensor& weight, const Tensor& bias,
                   const Dims& stride, const Dims& padding, const Dims& dilation, bool transposed,
                   const Dims& output_padding, int64_t groups) {
  const Convolution convolution = checked_convolution(input, weight, stride, padding, dilation,
                                                      transposed, output_padding, groups);
  const Value x = as_image(input), kernel = as_kernel(weight);
  Value y = transposed ? convolution.input(x, kernel) : convolution.output(x, kernel);
  if (bias.defined()) {
    require(bias.type() == Type{input.dtype(), {y.size(-1)}}, "the bias does not fit");
    y = y + bias.to(y.dtype());
  }
  return result(move_dim(y, y.rank() - 1, 1), input, weight);
}

Tensors convolution_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                             const Dims& stride, const Dims& padding, const Dims& dilation,
                             bool transposed, const Dims& output_padding, int64_t groups,
                             const Dims& wanted) {
  const Convolution convolution = checked_convolution(input, weight, stride, padding, dilation,
                                                      transposed, output_padding, groups);
  const Dims expected =
      transposed ? join({input.size(0), weight.size(1) * groups}, convolution.sliding().input)
                 : join({input.size(0), weight.size(0)}, convolution.sliding().output);
  require(grad.type() == Type{common_float({input}), expected}, "the gradient does not fit");
  const Value g = as_image(grad), x = as_image(input), kernel = as_kernel(weight);
  Tensors grads(3);
  if (wanted[0] != 0) {
    const Value by_input =
        transposed ? convolution.output(g, kernel) : convolution.input(g, kernel);
    grads[0] = result(move_dim(by_input, x.rank() - 1, 1), input, weight);
  }
  if (wanted[1] != 0) {
    const Value by_kernel = transposed ? convolution.kernel(g, x) : convolution.kernel(x, g);
    grads[1] =
        result(transpose(by_kernel, inverse_permutation(kernel_order(weight))), input, weight);
  }
  if (wanted[2] != 0) grads[2] = fast_sum(kept(widen(g)), range(g.rank() - 1)).to(grad.dtype());
  return grads;
}

const Lowerings lowerings{
    {"convolution_overrideable", convolution},
    {"convolution_backward_overrideable", convolution_backward},
};

}  // namespace
}  // namespace systole::lowering

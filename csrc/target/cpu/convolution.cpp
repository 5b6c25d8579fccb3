// Convolutions and pooling. XLA's CPU backend has fast code for few of their shapes.
#include "lowering/nn/convolution.h"

#include "lowering/linalg/matmul.h"
#include "target/cpu/forms.h"

namespace systole::target::cpu {
namespace {

// The largest kernel for which a shifted copy of the image is made for each tap (element).
constexpr int64_t kMostTaps = 49;

// One array for each position within `window`, which covers the dimensions from `first` on. For a
// small window, combining these fuses into one loop.
Values window_elements(const Value& x, const Operand& fill, int64_t first, Window window) {
  const int64_t rank = std::ssize(window.sizes);
  const Dims output = window.resolve(pick(x.dims(), range(first, first + rank))),
             places = row_major_strides(window.sizes);
  Dims low(x.rank()), high(x.rank()), gaps(x.rank());
  for (int64_t i = 0; i < rank; ++i) {
    low[first + i] = window.low[i];
    high[first + i] = window.high[i];
    gaps[first + i] = window.input_dilations[i] - 1;
  }
  Values all(product(window.sizes), pad(x, fill, low, high, gaps));
  for (int64_t element = 0; element < std::ssize(all); ++element) {
    for (int64_t i = 0; i < rank; ++i) {
      const int64_t offset = element / places[i] % window.sizes[i] * window.dilations[i];
      all[element] = narrow(all[element], first + i, offset, output[i], window.strides[i]);
    }
  }
  return all;
}

// The CPU convolves one group at a time. With one channel in each, a short sum of shifted images is
// many times faster.
bool is_depthwise(int64_t in, int64_t out, int64_t groups, const Dims& kernel) {
  return groups > 1 && in == 1 && out == groups && product(kernel) <= kMostTaps;
}

Values shifts(const Value& x, const Dims& kernel, Window window) {
  window.sizes = kernel;
  return window_elements(widen(x), 0, 1, window);
}

class CpuConvolution final : public Convolution {
 public:
  using Convolution::Convolution;

  Value output(const Value& input, const Value& kernel) const override {
    if (!has_large_kernel(input, kernel.size(-1))) return Convolution::output(input, kernel);
    return reshape(contract(patches(input), as_matrix(kernel), {{1}, {1}}),
                   around(input.size(0), sliding_.output, kernel.size(-1)));
  }

  Value input(const Value& output, const Value& kernel) const override {
    if (has_large_kernel(output, output.size(-1))) return input_by_patches(output, kernel);
    if (groups_ == 1 && product(sliding_.stride) > 1 &&
        sliding_.dilation == Dims(sliding_.rank(), 1))
      return input_by_phase(output, kernel);
    return Convolution::input(output, kernel);
  }

  Value kernel(const Value& input, const Value& output) const override {
    const int64_t rank = sliding_.rank(), batch = input.size(0), in = input.size(-1) / groups_;
    if (has_large_kernel(output, output.size(-1))) {
      const Value matrix = contract(as_rows(output), patches(input), {{0}, {0}});
      return transpose(reshape(matrix, join({output.size(-1), in}, sliding_.kernel)),
                       join(range(2, rank + 2), {1, 0}));
    }
    if (groups_ == 1 && product(sliding_.kernel) == 1) {
      const Value x = under_taps(input)[0];
      return reshape(dot_general(x, widen(output), {range(rank + 1), range(rank + 1)}, x.dtype()),
                     join(sliding_.kernel, {in, output.size(-1)}));
    }
    if (is_depthwise(in, output.size(-1), groups_, sliding_.kernel)) {
      Values sums;
      for (const Value& x : under_taps(input))
        sums.push_back(sum(x * widen(output), range(rank + 1)));
      return reshape(concatenate(sums, 0), join(sliding_.kernel, {1, groups_}));
    }
    // The CPU has no fast kernel for groups in the batch, so they go with the features.
    const Value taps = move_dim(output, 0, rank);
    const Value x = transpose(reshape(input, join({batch}, join(sliding_.input, {groups_, in}))),
                              around(rank + 2, range(1, rank + 2), 0));
    return move_dim(run(reshape(x, around(in, sliding_.input, groups_ * batch)), taps,
                        window(sliding_.dilation, sliding_.stride), {.features = groups_}),
                    0, rank);
  }

 private:
  Value run(const Value& x, const Value& kernel, const Window& window,
            Groups groups) const override {
    const Dims sizes = pick(kernel.dims(), range(kernel.rank() - 2));
    const Dims space = pick(x.dims(), range(1, x.rank() - 1));
    if (is_depthwise(kernel.size(-2), kernel.size(-1), groups.features, sizes)) {
      const Value taps = reshape(widen(kernel), {product(sizes), groups.features});
      const Values shifted = shifts(x, sizes, window);
      Value total = zeros_like(shifted[0]);
      for (int64_t i = 0; i < taps.size(0); ++i) total = total + shifted[i] * narrow(taps, 0, i, 1);
      return total;
    }
    if (product(space) >= product(sizes)) return Convolution::run(x, kernel, window, groups);
    // XLA exchanges an image with a kernel that is larger, and has no fast code for what comes of
    // that. So such an image is padded first.
    Window resolved = window;
    resolved.sizes = sizes;
    resolved.resolve(space);
    return Convolution::run(materialized(padded_for(resolved, x)), kernel,
                            {.strides = resolved.strides, .dilations = resolved.dilations}, groups);
  }

  // Where the kernel outweighs the image's patches, the CPU is faster at multiplying those with it
  // as PyTorch stores it, than at moving it into another order.
  bool has_large_kernel(const Value& image, int64_t out) const {
    return groups_ == 1 && is_float(image.dtype()) && image.numel() > 0 &&
           product(sliding_.kernel) <= kMostTaps && image.size(0) * product(sliding_.output) < out;
  }
  // For each of the kernel's taps, the elements of the input that it meets.
  Values under_taps(const Value& input) const {
    return shifts(input, sliding_.kernel, window(sliding_.stride, sliding_.dilation));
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
    Values taps = under_taps(input);
    for (Value& tap : taps) tap = flatten(tap);
    const int64_t rows = input.size(0) * product(sliding_.output);
    const Value all = transpose(materialized(stack(taps, 0)), {1, 0});
    return materialized(reshape(all, {rows, all.numel() / rows}));
  }
  Value input_by_patches(const Value& output, const Value& kernel) const {
    const Dims places = row_major_strides(sliding_.kernel);
    const Dims dims = around(output.size(0), sliding_.output, kernel.size(-2));
    const Value by_patch = contract(as_rows(output), as_matrix(kernel), {{1}, {0}});
    const Value by_tap = materialized(
        transpose(reshape(by_patch, {product(dims), product(sliding_.kernel)}), {1, 0}));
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
      taps.push_back(divide_up(size, stride));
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
};

}  // namespace

std::unique_ptr<Convolution> CpuForms::convolution(Sliding sliding, int64_t groups) const {
  return std::make_unique<CpuConvolution>(std::move(sliding), groups);
}

// The channel goes last, where convolution has it.
Values CpuForms::reduce_windows(Values inputs, const Values& initial, const Sliding& sliding,
                                const Reducer& reducer) const {
  if (product(sliding.kernel) > kMostFused)
    return Forms::reduce_windows(inputs, initial, sliding, reducer);
  const int64_t last = inputs[0].rank() - 1, channel = last - sliding.rank();
  const Window window{sliding.kernel, sliding.stride, sliding.padding, sliding.overhang(),
                      sliding.dilation};
  std::vector<Values> elements(product(sliding.kernel));
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Values all =
        window_elements(move_dim(inputs[i], channel, last), initial[i], channel, window);
    for (size_t j = 0; j < all.size(); ++j) elements[j].push_back(all[j]);
  }
  Values results = elements[0];
  for (size_t j = 1; j < elements.size(); ++j) results = reducer(results, elements[j]);
  for (Value& result : results) result = move_dim(result, last, channel);
  return results;
}

}  // namespace systole::target::cpu

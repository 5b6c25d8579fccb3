// Convolutions of one to three dimensions, plain and transposed.
#include <algorithm>

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/nn/spatial.h"

namespace systole::lowering {
namespace {

// A convolution from an input to an output, and its two transposes. What PyTorch calls a transposed
// convolution runs the same three with the roles of input and output exchanged.
//
// Images are [batch, space..., channel] here, and kernels [space..., in, out]. Some targets take no
// other order, and the rest choose their own anyway.
class Convolution {
 public:
  Convolution(Sliding sliding, int64_t groups) : sliding_(std::move(sliding)), groups_(groups) {
    sliding_.resolve();
  }

  const Sliding& sliding() const { return sliding_; }
  // Each of the three, from the other two.
  Value output(const Value& input, const Value& kernel) const;
  Value input(const Value& output, const Value& kernel) const;
  Value kernel(const Value& input, const Value& output) const;

 private:
  Window window(const Dims& strides, const Dims& dilations) const;

  Sliding sliding_;
  int64_t groups_;
};

Value run(const Value& x, const Value& kernel, const Window& window, Groups groups) {
  return convolve(x, kernel, window, groups, opmath(x.dtype()));
}

Value Convolution::output(const Value& input, const Value& kernel) const {
  return run(input, kernel, window(sliding_.stride, sliding_.dilation), {.features = groups_});
}

Value Convolution::input(const Value& output, const Value& kernel) const {
  const int64_t rank = sliding_.rank();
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
Value Convolution::kernel(const Value& input, const Value& output) const {
  const int64_t rank = sliding_.rank();
  const Value taps = move_dim(output, 0, rank);
  const Value x = transpose(input, around(rank + 1, range(1, rank + 1), 0));
  return move_dim(run(x, taps, window(sliding_.dilation, sliding_.stride), {.batch = groups_}), 0,
                  rank);
}

Window Convolution::window(const Dims& strides, const Dims& dilations) const {
  Dims high = sliding_.overhang();
  // A remainder too short for another step needs no cropping.
  for (size_t i = 0; i < high.size(); ++i) {
    if (high[i] < 0 && high[i] > -strides[i]) high[i] = 0;
  }
  return {.strides = strides, .low = sliding_.padding, .high = high, .dilations = dilations};
}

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
  // These are the integers that PyTorch convolves.
  const bool is_valid_integer = dtype == i64 || (plain && dtype >= u8 && dtype <= i32);
  require((is_float(dtype) && !is_float8(dtype)) ||
              (is_valid_integer && item_size(dtype) * 8 <= facts().integer_convolution_bits),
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
  if (wanted[2] != 0)
    grads[2] = fast_sum(materialized(widen(g)), range(g.rank() - 1)).to(grad.dtype());
  return grads;
}

const Lowerings lowerings{
    {"convolution_overrideable", convolution},
    {"convolution_backward_overrideable", convolution_backward},
};

}  // namespace
}  // namespace systole::lowering

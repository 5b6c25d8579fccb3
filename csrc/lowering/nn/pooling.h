#pragma once

#include "lowering/nn/spatial.h"

// The windows of average and max pooling.
namespace systole::lowering {

// An empty `stride` stands for the kernel's size.
Sliding pooling_windows(const Value& x, int64_t rank, const Dims& kernel, const Dims& stride,
                        const Dims& padding, const Dims& dilation, bool ceil_mode);

// Adaptive pooling's windows along one dimension, each [output, longest window]. A shorter window
// repeats its last index where it is not `inside`.
struct AdaptiveWindows {
  AdaptiveWindows(int64_t input, int64_t output);

  Value index, inside, length;
};

// Checks the arguments of adaptive pooling, and returns the input's spatial sizes.
Dims adaptive_input(const Tensor& x, int64_t rank, const Dims& output);

}  // namespace systole::lowering

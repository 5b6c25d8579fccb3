#pragma once

#include "lowering/core/tensor.h"

// How interpolation weighs the samples around a point.
namespace systole::lowering {

// Keys' cubic, at a distance of up to 2 samples. PyTorch's is as sharp as OpenCV's, -0.75, except
// with antialiasing, where it follows Pillow's -0.5.
inline constexpr double kSharpCubic = -0.75, kSmoothCubic = -0.5;
Value cubic_weight(const Value& distance, double sharpness);

enum class Filter : uint8_t {
  nearest,
  nearest_exact,
  linear,
  cubic,
  antialiased_linear,
  antialiased_cubic,
  antialiased_lanczos,
};

// The resizing of one dimension.
struct Resizing {
  Filter filter;
  int64_t input, output;
  bool align_corners;
  std::optional<double> scale_factor;

  bool picks_nearest() const { return filter <= Filter::nearest_exact; }
  // The distance between neighbouring outputs, in inputs.
  double step() const;
};

// The inputs that each output is made of. All three are [output, tap], except that the nearest
// filters have just an `index` [output]. Where `used` is defined, it marks the taps that count.
struct Taps {
  Value index, weight, used;
};

Taps taps_of(const Resizing& resizing, DType dtype);

}  // namespace systole::lowering

#include "lowering/nn/filters.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace systole::lowering {
namespace {

Value sinc(const Value& x) {
  const Value angle = x * std::numbers::pi;
  return select(x == 0, 1, sin(angle) / angle);
}

int64_t radius(Filter filter) {
  if (filter == Filter::linear || filter == Filter::antialiased_linear) return 1;
  return filter == Filter::antialiased_lanczos ? 3 : 2;
}

Value weight_at(Filter filter, const Value& offset) {
  const Value distance = abs(offset);
  const Value inside =
      radius(filter) == 1 ? 1 - distance
      : radius(filter) == 2
          ? cubic_weight(distance, filter == Filter::cubic ? kSharpCubic : kSmoothCubic)
          : sinc(distance) * sinc(distance / 3);
  return select(distance < radius(filter), inside, 0);
}

// PyTorch finds the nearest input in float32, whatever the dtype.
Taps nearest_taps(const Resizing& resizing) {
  Value position = iota({resizing.output}, 0).to(f32);
  if (resizing.filter == Filter::nearest_exact) position = position + 0.5;
  return {minimum((position * resizing.step()).to(i32), resizing.input - 1)};
}

// A fixed number of neighbours. Beyond the edge, the last one is repeated.
Taps interpolating_taps(const Resizing& resizing, DType dtype) {
  const int64_t reach = radius(resizing.filter);
  const Value position = iota({resizing.output, 1}, 0).to(dtype);
  Value source = resizing.align_corners ? position * resizing.step()
                                        : (position + 0.5) * resizing.step() - 0.5;
  if (resizing.filter == Filter::linear) source = maximum(source, 0);
  const Value base = minimum(floor(source), resizing.input - 1),
              offset = iota({2 * reach}, 0) - (reach - 1);
  return {clamp(base.to(i32) + offset, 0, resizing.input - 1),
          weight_at(resizing.filter, offset.to(dtype) - clamp(source - base, 0, 1))};
}

// The filter widens as the image shrinks. It is cut at the edges, and scaled to sum to one.
Taps antialiasing_taps(const Resizing& resizing, DType dtype) {
  const double stretch = std::max(resizing.step(), 1.0),
               support = stretch * static_cast<double>(radius(resizing.filter));
  const auto count = static_cast<int64_t>(
      std::min(2 * std::ceil(support) + 1, static_cast<double>(resizing.input)));
  const Value centre = (iota({resizing.output, 1}, 0).to(dtype) + 0.5) * resizing.step();
  const auto edge = [&](const Value& x) { return clamp(floor(x + 0.5), 0, resizing.input); };
  const Value index = edge(centre - support) + iota({count}, 0).to(dtype),
              used = index < edge(centre + support);
  const Value weight =
      select(used, weight_at(resizing.filter, (index - centre + 0.5) * (1 / stretch)), 0);
  const Value total = sum(weight, {1}, true);
  return {minimum(index.to(i32), resizing.input - 1), weight / select(total == 0, 1, total), used};
}

}  // namespace

Value cubic_weight(const Value& distance, double sharpness) {
  const Value& d = distance;
  return select(d < 1, ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1,
                (((d - 5) * d + 8) * d - 4) * sharpness);
}

double Resizing::step() const {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  if (align_corners) return output > 1 ? ratio(input - 1, output - 1) : 0;
  // At these sizes PyTorch ignores the factor that it was given.
  const bool by_size = filter == Filter::nearest && (output == input || output == 2 * input);
  return !by_size && scale_factor && *scale_factor > 0 ? 1 / *scale_factor : ratio(input, output);
}

Taps taps_of(const Resizing& resizing, DType dtype) {
  if (resizing.picks_nearest()) return nearest_taps(resizing);
  return resizing.filter <= Filter::cubic ? interpolating_taps(resizing, dtype)
                                          : antialiasing_taps(resizing, dtype);
}

}  // namespace systole::lowering

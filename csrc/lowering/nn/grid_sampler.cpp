// Sampling an image at the points of a grid. Each tap gathers all the channels of one pixel.
#include "lowering/core/lowering.h"
#include "lowering/nn/filters.h"
#include "lowering/nn/spatial.h"

namespace systole::lowering {
namespace {

// In the order of PyTorch's numbers for them.
enum class Interpolation : uint8_t { linear, nearest, cubic };
enum class Outside : uint8_t { zeros, border, reflection };

// A coordinate in pixels, and its derivative by the grid's.
struct Coordinate {
  Value at, slope;
};

// The neighbours along one dimension, each [batch, point, tap].
struct Neighbours {
  Value at, weight, slope;
};

struct Axis {
  Coordinate brought_inside(Coordinate c) const {
    if (outside == Outside::zeros) return c;
    const int64_t period = align_corners ? size - 1 : size;
    if (outside == Outside::reflection && period > 0) {
      const double edge = align_corners ? 0 : -0.5;
      const Value offset = c.at - edge, phase = abs(offset) % (2 * period),
                  returning = phase >= period;
      c = {select(returning, 2 * period - phase, phase) + edge,
           select(returning ^ (offset < 0), -c.slope, c.slope)};
    }
    // NaN becomes 0.
    return {select(c.at > 0, minimum(c.at, size - 1), 0),
            select((c.at > 0) & (c.at < size - 1), c.slope, 0)};
  }

  Neighbours neighbours(const Value& grid, Interpolation interpolation) const {
    const double half = static_cast<double>(align_corners ? size - 1 : size) / 2;
    Coordinate c{align_corners ? (grid + 1) * half : (grid + 1) * half - 0.5,
                 full_like(grid, half)};
    if (interpolation == Interpolation::cubic) {
      const Value base = floor(c.at), tap = iota({4}, 0).to(grid.dtype()) - 1;
      const Value d = abs(c.at - base - tap);
      const Value slope = select(d < 1, (3 * (kSharpCubic + 2) * d - 2 * (kSharpCubic + 3)) * d,
                                 ((3 * d - 10) * d + 8) * kSharpCubic);
      return {brought_inside({base + tap, c.slope}).at, cubic_weight(d, kSharpCubic),
              select(tap > 0, -slope, slope) * half};
    }
    c = brought_inside(c);
    if (interpolation == Interpolation::nearest)
      return {round_even(c.at), full_like(grid, 1), zeros_like(grid)};
    const Value base = floor(c.at), upper = iota({2}, 0) == 1;
    return {base + upper.to(grid.dtype()), select(upper, c.at - base, 1 - (c.at - base)),
            select(upper, c.slope, -c.slope)};
  }

  int64_t size;
  Outside outside;
  bool align_corners;
};

// Every combination of the axes' neighbours, as [batch, point, tap, 1].
class Sampler {
 public:
  Sampler(const Tensor& input, const Tensor& grid, int64_t rank, int64_t interpolation,
          int64_t outside, bool align_corners)
      : input_(input), sizes_(spatial_dims(input, rank)) {
    common_float({input, grid});
    require(input.rank() == rank + 2 && grid.rank() == rank + 2 && grid.size(0) == input.size(0) &&
                grid.size(-1) == rank && product(sizes_) > 0 && product(sizes_) < INT32_MAX,
            "the grid does not fit the image");
    require(
        interpolation >= 0 && interpolation <= (rank == 2 ? 2 : 1) && outside >= 0 && outside <= 2,
        "no such mode");
    output = join({input.size(0), input.size(1)}, pick(grid.dims(), range(1, rank + 1)));
    const Dims points{input.size(0), product(pick(output, range(2, rank + 2)))};
    const Value coordinates = reshape(widen(grid), join(points, {rank}));
    index_ = scalar(i32, 0);
    inside_ = scalar(pred, 1);
    for (int64_t i = 0; i < rank; ++i) {
      // The grid names the innermost dimension first.
      const Neighbours near =
          Axis{sizes_[i], static_cast<Outside>(outside), align_corners}.neighbours(
              narrow(coordinates, 2, rank - 1 - i, 1), static_cast<Interpolation>(interpolation));
      const Dims taps(rank, near.at.size(2));
      const auto combined = [&](const Value& x) {
        return reshape(broadcast_in_dim(x, join(points, taps), {0, 1, 2 + i}),
                       join(points, {product(taps), 1}));
      };
      const Value within = (near.at >= 0) & (near.at < sizes_[i]);
      index_ = index_ * sizes_[i] + combined(select(within, near.at, 0).to(i32));
      inside_ = inside_ & combined(within);
      weights_.push_back(combined(near.weight));
      slopes_.push_back(combined(near.slope));
    }
  }

  // [batch, point, tap, channel]
  Value pixels() const {
    const Value rows = reshape(input_, {output[0], output[1], product(sizes_)});
    return select(inside_, widen(gather(move_dim(rows, 1, 2), index_, addressing())), 0);
  }

  // The transpose of `pixels`.
  Value added_up(const Value& pixels) const {
    const Value rows = scatter(zeros({output[0], product(sizes_), output[1]}, pixels.dtype()),
                               index_, select(inside_, pixels, 0), addressing(), std::plus<>());
    return reshape(move_dim(rows, 2, 1), input_.dims());
  }

  // The taps' weights, or their derivative along one dimension.
  Value weights(std::optional<size_t> along = std::nullopt) const {
    Value total = scalar(weights_[0].dtype(), 1);
    for (size_t i = 0; i < weights_.size(); ++i)
      total = total * (along == i ? slopes_ : weights_)[i];
    // On the CPU, a coordinate that is not finite gives NaN in two dimensions, but 0 in three.
    return weights_.size() == 3 ? select(inside_, total, 0) : total;
  }

  Dims output;

 private:
  static Addressing addressing() { return {{1}, {0}, {0}}; }

  Value input_;
  Dims sizes_;
  Value index_, inside_;
  Values weights_, slopes_;
};

template <int kRank>
Value sample(const Tensor& input, const Tensor& grid, int64_t interpolation, int64_t outside,
             bool align_corners) {
  const Sampler sampler(input, grid, kRank, interpolation, outside, align_corners);
  const Value points = sum(sampler.pixels() * sampler.weights(), {2});
  return reshape(move_dim(points, 2, 1), sampler.output).to(input.dtype());
}

template <int kRank>
Values sample_backward(const Tensor& grad, const Tensor& input, const Tensor& grid,
                       int64_t interpolation, int64_t outside, bool align_corners,
                       const Dims& wanted) {
  const Sampler sampler(input, grid, kRank, interpolation, outside, align_corners);
  require(grad.type() == Type{input.dtype(), sampler.output}, "the gradient does not fit");
  const Value weights = sampler.weights();
  const Value g = unsqueeze(
      move_dim(reshape(widen(grad), {grad.size(0), grad.size(1), weights.size(1)}), 1, 2), 2);
  Value by_grid = zeros_like(grid);
  if (static_cast<Interpolation>(interpolation) != Interpolation::nearest) {
    const Value by_weight = sum(g * sampler.pixels(), {3}, true);
    Values parts;
    for (int i = kRank - 1; i >= 0; --i) parts.push_back(sum(by_weight * sampler.weights(i), {2}));
    by_grid = reshape(concatenate(parts, 2), grid.dims()).to(grid.dtype());
  }
  return {wanted[0] != 0 ? sampler.added_up(g * weights).to(input.dtype()) : Value(), by_grid};
}

const Lowerings lowerings{
    {"grid_sampler_2d", sample<2>},
    {"grid_sampler_3d", sample<3>},
    {"grid_sampler_2d_backward", sample_backward<2>},
    {"grid_sampler_3d_backward", sample_backward<3>},
};

}  // namespace
}  // namespace systole::lowering

// Ops that rearrange elements into a new tensor.
#include "lowering/index/shape.h"

#include <algorithm>

#include "lowering/core/alternatives.h"
#include "lowering/core/forms.h"
#include "lowering/core/strides.h"

namespace systole::lowering {
namespace {

constexpr int64_t kLongestPlainList = 64, kGroup = 16;

// The time to compile one concatenation grows with the square of its number of operands.
Value concatenate_in_groups(const Values& parts, int64_t dim) {
  if (std::ssize(parts) <= kLongestPlainList) return concatenate(parts, dim);
  Values groups;
  for (int64_t first = 0; first < std::ssize(parts); first += kGroup) {
    const int64_t end = std::min(first + kGroup, std::ssize(parts));
    groups.push_back(materialized(concatenate({parts.begin() + first, parts.begin() + end}, dim)));
  }
  return concatenate_in_groups(groups, dim);
}

// A long list of one shape is stacked. Its parts then keep their places when their size is bounded,
// and need no offset each.
Value joined_along(const Values& parts, int64_t dim) {
  const Dims& shape = parts[0].dims();
  const auto is_alike = [&](const Value& part) { return part.dims() == shape; };
  if (std::ssize(parts) <= kLongestPlainList || !std::ranges::all_of(parts, is_alike))
    return concatenate_in_groups(parts, dim);
  Values layers;
  for (const Value& part : parts) layers.push_back(unsqueeze(part, dim));
  return reshape(concatenate_in_groups(layers, dim),
                 with(shape, dim, std::ssize(parts) * shape[dim]));
}

// The program is then the same whichever of the parts are empty.
Values without_empty(const Values& parts, int64_t dim) {
  const Dims empty = with(parts[0].dims(), dim, 0);
  Values others;
  for (const Value& part : parts) {
    require(part.rank() == parts[0].rank() && with(part.dims(), dim, 0) == empty,
            "the sizes do not match");
    if (part.size(dim) > 0) others.push_back(part);
  }
  return others.empty() ? Values{parts[0]} : others;
}

Tensor cat(const Tensors& tensors, int64_t dim) {
  const DType result = destination_dtype(result_type(tensors));
  require(can_cast(result_type(tensors), result), "the inputs cannot be cast to ", result);
  Values parts;
  for (const Tensor& tensor : tensors) {
    require(tensor.rank() > 0, "a tensor has no dimensions");
    // An empty vector goes with any shape.
    if (tensor.dims() != Dims{0}) parts.push_back(tensor.to(result));
  }
  if (parts.empty()) return zeros({0}, result);
  dim = wrap_dim(dim, parts[0].rank());
  const Value joined = joined_along(without_empty(parts, dim), dim);
  const bool one_format = std::ranges::all_of(
      tensors, [&](const Tensor& x) { return !in_format_of(x, joined).layout.empty(); });
  return one_format ? in_format_of(tensors[0], joined) : Tensor(joined);
}

// Writes the joined parts into `self`, from `start` on.
Value place(const Tensor& self, const Tensors& parts, Dim dim, const Tensor& start) {
  Values starts(self.rank(), scalar(i32, 0));
  starts[dim] = start.to(i32);
  return dynamic_update_slice(self, concatenate({parts.begin(), parts.end()}, dim), starts);
}

template <bool kUpper>
Value triangle(const Tensor& self, const Tensor& diagonal) {
  require(self.rank() >= 2, "a triangle needs a matrix");
  const Dims matrix{self.size(-2), self.size(-1)};
  const Value offset = iota(matrix, 1) - iota(matrix, 0);
  const Value edge = on_host({diagonal}, i32, [](auto numbers) {
    return std::clamp<double>(numbers[0], INT32_MIN, INT32_MAX);
  });
  return select(kUpper ? offset >= edge : offset <= edge, self, 0);
}

Value flip(const Tensor& self, const Dims& dims) {
  return reverse(self, dims.empty() ? dims : wrap_dims(dims, self.rank()));
}

Value repeat(const Tensor& self, const Dims& repeats) {
  require(std::ssize(repeats) >= self.rank(), "too few repeats");
  const Dims sizes = join(Dims(repeats.size() - self.rank(), 1), self.dims());
  Dims split, mapping, merged;
  for (size_t i = 0; i < sizes.size(); ++i) {
    split.insert(split.end(), {repeats[i], sizes[i]});
    mapping.push_back(std::ssize(split) - 1);
    merged.push_back(repeats[i] * sizes[i]);
  }
  return reshape(broadcast_in_dim(reshape(self, sizes), split, mapping), merged);
}

Value rolled(const Value& x, const Tensor& shift, int64_t dim) {
  const int64_t size = x.size(dim);
  // A double would round a large shift, so the host cannot take this remainder.
  const Value moved = constant_until_changed(shift, i64) % size;
  const DType index = index_type(2 * size);
  Values starts(x.rank(), scalar(index, 0));
  starts[dim] = select(moved > 0, size - moved, -moved).to(index);
  return dynamic_slice(concatenate({x, x}, dim), starts, x.dims());
}

template <bool kKeepsFormat>
Tensor roll(const Tensor& self, const Tensors& shifts, const Dims& dims) {
  require(shifts.size() == std::max<size_t>(dims.size(), 1), "each dimension needs its shift");
  if (self.numel() == 0) return self;
  if (dims.empty()) return reshape(rolled(flatten(self), shifts[0], 0), self.dims());
  Value x = self;
  for (size_t i = 0; i < dims.size(); ++i) x = rolled(x, shifts[i], wrap_dim(dims[i], x.rank()));
  return kKeepsFormat ? in_format_of(self, x) : Tensor(x);
}

// `edges` has a pair for each dimension, from the last one backwards. A negative edge crops.
Tensor constant_pad(const Tensor& self, const Dims& edges, const Coefficient& fill) {
  require(edges.size() % 2 == 0 && std::ssize(edges) <= 2 * self.rank(), "the edges do not fit");
  Dims low(self.rank()), high(self.rank());
  for (int64_t i = 0, dim = self.rank() - 1; i < std::ssize(edges); i += 2, --dim) {
    low[dim] = edges[i];
    high[dim] = edges[i + 1];
    const int64_t left = self.size(dim) + std::min<int64_t>(low[dim], 0);
    require(left >= 0 && high[dim] >= -left && std::max(low[dim], high[dim]) < int64_t{1} << 60,
            "an edge is out of range");
  }
  const Value padded = pad(self, fill.checked_to(self.dtype()), low, high);
  const bool only_crops = std::ranges::all_of(edges, [](int64_t edge) { return edge <= 0; });
  return only_crops ? laid_out(padded, order_by_strides(padded.dims(), {self.strides}))
                    : in_format_of(self, padded);
}

// `x`, with its last three dimensions split, permuted and merged again.
Tensor regroup(const Tensor& x, const Dims& split, const Dims& permutation, const Dims& merged) {
  const Dims batch = pick(x.dims(), range(x.rank() - 3));
  const Value images = transpose(reshape(x, join({product(batch)}, split)), permutation);
  return in_format_of(x, reshape(images, join(batch, merged)));
}

Tensor pixel_shuffle(const Tensor& self, int64_t factor) {
  require(self.rank() >= 3 && factor > 0 && factor <= INT32_MAX &&
              self.size(-3) % (factor * factor) == 0,
          "the factor does not fit");
  const int64_t c = self.size(-3) / (factor * factor), h = self.size(-2), w = self.size(-1);
  return regroup(self, {c, factor, factor, h, w}, {0, 1, 4, 2, 5, 3}, {c, h * factor, w * factor});
}

Tensor pixel_unshuffle(const Tensor& self, int64_t factor) {
  require(self.rank() >= 3 && factor > 0 && factor <= INT32_MAX && self.size(-2) % factor == 0 &&
              self.size(-1) % factor == 0,
          "the factor does not fit");
  const int64_t c = self.size(-3), h = self.size(-2) / factor, w = self.size(-1) / factor;
  return regroup(self, {c, h, factor, w, factor}, {0, 1, 3, 5, 2, 4}, {c * factor * factor, h, w});
}

// Sums [batch, i, j, width] over equal i + j. Reading padded rows as one shorter shifts row i by i.
Value sum_antidiagonals(const Value& x) {
  if (x.size(1) > x.size(2)) return sum_antidiagonals(move_dim(x, 1, 2));
  const int64_t batch = x.size(0), rows = x.size(1), length = rows + x.size(2), width = x.size(3);
  const Value flat = reshape(pad_dim(x, 0, 2, 0, rows), {batch, rows * length, width});
  return sum(reshape(narrow(flat, 1, 0, rows * (length - 1)), {batch, rows, length - 1, width}),
             {1});
}

// Cut into pieces of one step, piece j of window i lands on piece i + j of the result.
Value unfold_backward(const Tensor& grad, const Dims& sizes, int64_t dim, int64_t size,
                      int64_t step) {
  dim = wrap_dim(dim, std::ssize(sizes));
  require(step > 0, "the step must be positive");
  const Value none = zeros(sizes, grad.dtype());
  if (grad.numel() == 0) return none;
  if (sizes.empty()) return reshape(grad, {});
  const int64_t length = sizes[dim], last = none.rank() - 1;
  require(size > 0 && size <= length, "the window does not fit");
  const int64_t windows = (length - size) / step + 1;
  require(grad.dims() == join(with(sizes, dim, windows), {size}), "the gradient does not fit");
  step = std::min(step, length);
  const int64_t pieces = divide_up(size, step), batch = none.numel() / length;
  const Value padded =
      pad_dim(move_dim(widen(grad), dim, last), 0, last + 1, 0, pieces * step - size);
  const Value total = sum_antidiagonals(reshape(padded, {batch, windows, pieces, step}));
  const Value rows = reshape(total, join(drop(sizes, {dim}), {total.size(1) * step}));
  return move_dim(pad_dim(rows, 0, last, 0, length - rows.size(last)), last, dim).to(grad.dtype());
}

const Lowerings lowerings{
    {"systole::place_(Tensor(a!) self, Tensor[] parts, int dim, Scalar start) -> Tensor(a!)",
     place},
    {"systole::barrier(Tensor self) -> Tensor", [](const Tensor& self) { return barrier(self); }},
    {"tril", triangle<false>},
    {"triu", triangle<true>},
    {"flip", ordered<like_first, flip>},
    {"repeat", repeat},
    {"constant_pad_nd", constant_pad},
    {"pixel_shuffle", pixel_shuffle},
    {"pixel_unshuffle", pixel_unshuffle},
    {"unfold_backward", unfold_backward},
};

}  // namespace

const Lowering& cat_lowering() {
  static const Lowering lowering{"cat", cat};
  return lowering;
}

// PyTorch joins two parts for each dimension, and an empty part makes the result contiguous.
Alternatives roll_lowerings() { return {{"roll"}, {"roll", roll<false>}, {"roll", roll<true>}}; }

}  // namespace systole::lowering

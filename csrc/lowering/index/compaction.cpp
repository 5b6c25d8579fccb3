// Ops that pack chosen elements together, or unpack them: nonzero, unique and masked_scatter.
#include <algorithm>

#include "lowering/core/lowering.h"
#include "lowering/index/scatter.h"
#include "lowering/index/sort.h"

namespace systole::lowering {
namespace {

// For each element of a vector, how many chosen ones there are up to it and with it.
Value running_count(const Value& chosen) {
  return scan(chosen.to(index_type(chosen.numel())), 0, 0, std::plus<>());
}

// Where each element of a vector lands when the chosen ones are packed; -1 for the others.
Value packed_places(const Value& chosen) { return select(chosen, running_count(chosen) - 1, -1); }

// The positions of the first `size` chosen elements of a vector, and then `fill`.
Value positions_of(const Value& chosen, int64_t size, int64_t fill) {
  const Value places = packed_places(chosen);
  return put_once_along(full({size}, places.dtype(), fill), 0, places,
                        iota(places.dims(), 0, places.dtype()));
}

// The coordinates of the first `size` elements that are not zero.
Value coordinates_of(const Tensor& self, int64_t size, const Operand& fill) {
  if (self.rank() == 0) return zeros({size, 0}, i64);
  const Value flat = positions_of(flatten(self.to(pred)), size, -1);
  const Dims strides = row_major_strides(self.dims());
  Values columns;
  for (int64_t dim = 0; dim < self.rank(); ++dim)
    columns.push_back(self.numel() == 0 ? flat : flat / strides[dim] % self.size(dim));
  return select(unsqueeze(flat < 0, 1), fill, stack(columns, 1).to(i64));
}

Value nonzero_static(const Tensor& self, int64_t size, const Tensor& fill) {
  return coordinates_of(self, size, fill.to(i64));
}

template <bool kUpper>
Value triangle_indices(int64_t rows, int64_t columns, int64_t diagonal,
                       std::optional<DType> dtype) {
  require(dtype.value_or(i64) == i64 || dtype == i32, "indices must be int64 or int32");
  require(std::max(rows, columns) <= INT32_MAX, "the matrix is too large");
  const Value offset = iota({rows, columns}, 1) - iota({rows, columns}, 0);
  require(offset.numel() <= INT32_MAX, "the matrix is too large");
  diagonal = std::clamp(diagonal, -rows, columns);
  int64_t size = 0;
  for (int64_t row = 0; row < rows; ++row) {
    size += std::clamp<int64_t>(kUpper ? columns - row - diagonal : row + diagonal + 1, 0, columns);
  }
  const Value inside = kUpper ? offset >= diagonal : offset <= diagonal;
  return transpose(coordinates_of(inside, size, 0), {1, 0}).to(dtype.value_or(i64));
}

// The order that sorts a matrix's rows: a stable sort by each column, from the last to the first.
Value row_order(const Value& rows) {
  const auto by_column = [&](const Value& step, const Values& order) -> Values {
    const Value column =
        dynamic_slice(rows, {scalar(i32, 0), rows.size(1) - 1 - step}, {rows.size(0), 1});
    const Value keys = take_along(flatten(column), 0, order[0]);
    return {take_along(order[0], 0, sort_with_indices(keys, 0)[1])};
  };
  return for_loop(rows.size(1), {iota({rows.size(0)}, 0)}, by_column)[0];
}

// The distinct slices along the first dimension, each slice's place among them, their counts, and
// how many there are. The host crops the first and the third to that number.
Values unique(const Tensor& self, bool consecutive) {
  const int64_t size = self.size(0);
  require(!is_complex(self.dtype()) && size <= INT32_MAX, "cannot sort ", self.type());
  Value rows = reshape(self, {size, product(drop(self.dims(), {0}))}), order;
  if (!consecutive && rows.size(1) == 1) {
    const Values both = sort_with_indices(rows, 0);
    rows = both[0];
    order = flatten(both[1]);
  } else if (!consecutive && size > 0) {
    order = row_order(rows);
    rows = gather(rows, unsqueeze(order, 1), {{0}});
  }
  const Value is_new = amax(rows != pad_dim(rows, 0, 0, 1, -1), {1}) | (iota({size}, 0) == 0);
  const Value group = running_count(is_new) - 1, starts = positions_of(is_new, size, size);
  return {reshape(gather(rows, unsqueeze(starts, 1), {{0}}), self.dims()),
          (order.defined() ? put_once_along(group, 0, order, group) : group).to(i64),
          (pad_dim(starts, size, 0, -1, 1) - starts).to(i64), sum(is_new.to(i32), {0})};
}

// A mask over `dims`, with the trailing dimensions that it is broadcast along taken as rows.
struct MaskedRows {
  MaskedRows(const Tensor& mask, const Dims& dims) {
    require(mask.dtype() == pred && product(dims) > 0, "the mask must be boolean");
    Value x = broadcast_to(mask, dims);
    for (int64_t dim = x.rank() - 1, own = mask.rank() - 1; dim >= 0; --dim, --own) {
      if (own >= 0 && mask.size(own) > 1 && mask.strides[own] != 0) break;
      width *= dims[dim];
      x = narrow(x, dim, 0, 1);
    }
    places = reshape(packed_places(flatten(x)), {x.numel(), 1});
  }

  int64_t width = 1;
  // A column: each row's place among the chosen ones, or -1.
  Value places;
};

Value masked_scatter(const Tensor& self, const Tensor& mask, const Tensor& source) {
  require(source.dtype() == self.dtype() && mask.dtype() == pred, "a dtype does not fit");
  const Value x = broadcast_to(self, broadcast_dims(self.dims(), mask.dims()));
  if (x.numel() == 0) return x;
  const auto [width, places] = MaskedRows(mask, x.dims());
  const int64_t count = std::min(source.numel() / width, places.numel());
  raise_if(places >= count, ErrorKind::runtime,
           "Number of elements of source < number of ones in mask");
  const Value rows = reshape(narrow(flatten(source), 0, 0, count * width), {count, width});
  return reshape(
      select(places < 0, reshape(x, {places.numel(), width}), gather(rows, places, {{0}})),
      x.dims());
}

// PyTorch's own uses masked_select, which would wait for the count.
Value masked_scatter_backward(const Tensor& grad, const Tensor& mask, const Dims& sizes) {
  const Value none = zeros(sizes, grad.dtype());
  if (grad.numel() == 0) return none;
  const auto [width, places] = MaskedRows(mask, grad.dims());
  const Value rows =
      scatter(zeros({none.numel() / width, width}, grad.dtype()), places,
              reshape(grad, {places.numel(), width}), {.indexed = {0}, .is_unique = true});
  return reshape(pad_dim(flatten(rows), 0, 0, 0, none.numel() % width), sizes);
}

const Lowerings lowerings{
    {"nonzero_static", nonzero_static},
    {"tril_indices", triangle_indices<false>},
    {"triu_indices", triangle_indices<true>},
    {"systole::unique(Tensor self, bool consecutive) -> (Tensor, Tensor, Tensor, Tensor)", unique},
    {"masked_scatter", masked_scatter},
    {"masked_scatter_backward", masked_scatter_backward},
};

}  // namespace
}  // namespace systole::lowering

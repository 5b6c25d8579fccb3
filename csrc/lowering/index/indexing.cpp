// Reading and writing whole rows or slices by their indices: `x[i]` and `index_*`.
#include <algorithm>

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/core/strides.h"
#include "lowering/index/scatter.h"

namespace systole::lowering {
namespace {

// Writes [positions..., others...] at coordinates along `dims`.
Put put_at(const Value& coordinates, const Dims& dims) {
  return without_widening([=](const Value& x, const Value& updates, const Combiner& combine) {
    return forms().put_slices(x, coordinates, updates, dims, combine);
  });
}

// The tensors in `x[a, :, b]`, as one array of coordinates.
struct Subscript {
  Subscript(const Tensor& self, const Tensors& indices) {
    require(std::ssize(indices) <= self.rank(), "too many indices");
    Values columns;
    for (int64_t dim = 0; dim < std::ssize(indices); ++dim) {
      if (!indices[dim].defined()) continue;
      dims.push_back(dim);
      positions = broadcast_dims(positions, indices[dim].dims());
    }
    require(!dims.empty(), "there is no index");
    for (int64_t dim : dims) {
      require(self.size(dim) > 0 || product(positions) == 0, "an empty dimension has no index");
      const Value index =
          product(positions) == 0 ? zeros(positions, indices[dim].dtype()) : Value(indices[dim]);
      columns.push_back(
          broadcast_to(checked_index(index, self.size(dim), ErrorKind::index, true), positions));
    }
    if (std::ranges::any_of(columns, [](const Value& column) { return column.dtype() == i64; })) {
      for (Value& column : columns) column = column.to(i64);
    }
    coordinates = stack(columns, std::ssize(positions));
    // Adjacent indices leave their dimensions in place; scattered ones put them first.
    const int64_t count = std::ssize(positions), rank = count + self.rank() - std::ssize(dims);
    const int64_t before = dims.back() - dims[0] + 1 == std::ssize(dims) ? dims[0] : 0;
    order = join(join(range(count, count + before), range(count)), range(count + before, rank));
  }

  Dims dims, positions;
  Value coordinates;
  // Takes [positions..., others...] to PyTorch's order.
  Dims order;
};

Tensor index(const Tensor& self, const Tensors& indices) {
  const Subscript subscript(self, indices);
  const Value result =
      transpose(gather(self, subscript.coordinates, {subscript.dims}), subscript.order);
  // It is laid out as an elementwise op of `self`, along the dimensions that stay, and the indices.
  const Dims others = drop(self.strides, subscript.dims);
  std::vector<Dims> all_strides{join(Dims(subscript.positions.size()), others)};
  for (int64_t dim : subscript.dims) {
    all_strides.push_back(
        join(broadcast_strides(indices[dim], subscript.positions), Dims(others.size())));
  }
  for (Dims& strides : all_strides) strides = pick(strides, subscript.order);
  return laid_out(result, order_by_strides(result.dims(), all_strides));
}

Value index_put(const Tensor& self, const Tensors& indices, const Tensor& values, bool accumulate,
                Unused /*unsafe*/) {
  require(values.dtype() == self.dtype(), "the values have another dtype");
  // A lone mask with one value needs no count of its elements.
  const auto mask = std::ranges::find_if(
      indices, [](const Tensor& x) { return x.defined() && x.dtype() == pred; });
  if (mask != indices.end()) {
    const int64_t first = mask - indices.begin();
    return select(broadcast_in_dim(*mask, self.dims(), range(first, first + mask->rank())),
                  accumulate ? self + values : Value(values), self);
  }
  const Subscript subscript(self, indices);
  const Dims shape =
      pick(join(subscript.positions, drop(self.dims(), subscript.dims)), subscript.order);
  Value updates = values;
  while (updates.rank() > std::ssize(shape) && updates.size(0) == 1) updates = squeeze(updates, 0);
  updates = transpose(broadcast_to(updates, shape), inverse_permutation(subscript.order));
  return put_at(subscript.coordinates, subscript.dims)(
      self, updates, accumulate ? Combiner(std::plus<>()) : nullptr);
}

// A vector of indices along `dim`, as a column of coordinates.
Value rows_of(const Value& x, int64_t dim, const Tensor& index, ErrorKind kind = ErrorKind::index,
              bool wrap = false) {
  require(index.rank() <= 1 && (x.size(dim) > 0 || index.numel() == 0),
          "the index must be a vector that fits");
  return reshape(checked_index(index, x.size(dim), kind, wrap), {index.numel(), 1});
}

Value index_select(const Tensor& self, Dim dim, const Tensor& index) {
  const Value x = at_least_1d(self);
  const Value rows =
      gather(x, rows_of(x, dim, index, dim == 1 ? ErrorKind::runtime : ErrorKind::index), {{dim}});
  return self.rank() == 0 ? reshape(rows, {}) : move_dim(rows, 0, dim);
}

// Writes slices along `dim`.
Put put_rows(const Value& rows, int64_t dim) {
  return [=](const Value& x, const Value& source, const Combiner& combine) {
    const Value slices = move_dim(at_least_1d(source), dim, 0);
    return reshape(put_at(rows, {dim})(at_least_1d(x), slices, combine), x.dims());
  };
}

// The same, once their indices are checked.
Put put_rows(const Tensor& self, Dim dim, const Tensor& index, ErrorKind kind = ErrorKind::index) {
  return put_rows(rows_of(at_least_1d(self), dim, index, kind), dim);
}

Value index_add(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source,
                const Coefficient& alpha) {
  require(source.dtype() == self.dtype() && source.rank() == self.rank(),
          "the source does not fit");
  const Value scaled = alpha.checked_to(opmath(self.dtype())) * widen(source);
  // The CPU hands these to scatter_add, which has another exception.
  const bool scatters =
      self.rank() > 1 && (dim == 0 || dim == self.rank() - 1) && index.dtype() == i64;
  return put_rows(self, dim, index, scatters ? ErrorKind::runtime : ErrorKind::index)(
      self, scaled.to(self.dtype()), std::plus<>());
}

Value index_reduce(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source,
                   const std::string& how, bool include_self) {
  require(how == "prod" || how == "mean" || how == "amax" || how == "amin", "unknown reduction");
  require(self.dtype() != pred && !is_complex(self.dtype()), "not implemented for ", self.dtype());
  require(source.dtype() == self.dtype() && source.rank() == self.rank(),
          "the source does not fit");
  if (!is_sparse_update(self, source))
    return reduce_into(self, source, how, include_self, put_rows(self, dim, index));
  const Value rows = rows_of(self, dim, index);
  const Slots slots(rows, 0);
  const auto take = [&](const Value& x, const Value& at) {
    return move_dim(gather(x, at, {{dim}}), 0, dim);
  };
  const Value part = reduce_into(take(self, slots.index), source, how, include_self,
                                 put_rows(slots.of_index, dim));
  // Repeats of an index all write the same result.
  return put_rows(rows, dim)(self, take(part, slots.of_index), nullptr);
}

Value index_copy(const Tensor& self, Dim dim, const Tensor& index, const Tensor& source) {
  require(index.dtype() == i64, "the index must be int64");
  require(at_least_1d(source).rank() == at_least_1d(self).rank(), "the source has another rank");
  return put_rows(self, dim, index)(self, source, nullptr);
}

Value index_fill(const Tensor& self, Dim dim, const Tensor& index, const Tensor& value) {
  require(index.dtype() == i64 && value.rank() == 0 &&
              (!is_complex(value.dtype()) || is_complex(self.dtype())),
          "the index or the value does not fit");
  const Value x = at_least_1d(self);
  const Value rows =
      broadcast_to(value.checked_to(x.dtype()), inserted(drop(x.dims(), {dim}), 0, index.numel()));
  return reshape(put_at(rows_of(x, dim, index, ErrorKind::index, true), {dim})(x, rows, nullptr),
                 self.dims());
}

const Lowerings lowerings{
    {"index.Tensor", index},
    {"_index_put_impl_", index_put},
    {"index_select", index_select},
    {"index_add", index_add},
    {"index_reduce", index_reduce},
    {"index_copy", index_copy},
    {"index_fill_.int_Scalar", index_fill},
    {"index_fill_.int_Tensor", index_fill},
};

}  // namespace
}  // namespace systole::lowering

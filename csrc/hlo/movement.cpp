#include "hlo/movement.h"

#include <algorithm>

#include "base/invariant.h"
#include "hlo/attributes.h"

namespace systole::hlo {
namespace {

Dims positions_of(const Value& indices) { return drop(indices.dims(), {indices.rank() - 1}); }

// The shape that `addressing` takes out of `x`.
Dims addressed_dims(const Value& x, const Value& indices, const Addressing& addressing) {
  expect(is_integer(indices.dtype()) && indices.size(-1) == std::ssize(addressing.indexed) &&
             pick(x.dims(), addressing.batch) == pick(indices.dims(), addressing.index_batch),
         indices.type(), " cannot index ", x.type());
  return join(positions_of(indices), drop(x.dims(), join(addressing.indexed, addressing.batch)));
}

// `rank` is that of the gather's result, or of the scatter's updates.
Indexing indexing_of(int64_t rank, const Value& indices, const Addressing& addressing) {
  return {.addressing = addressing,
          .window_dims = range(indices.rank() - 1, rank),
          .index_vector_dim = indices.rank() - 1};
}

void check_window(const Value& x, const Values& starts, const Dims& sizes) {
  expect(std::ssize(starts) == x.rank() && std::ssize(sizes) == x.rank() &&
             std::ranges::equal(sizes, x.dims(), std::less_equal<>()),
         "no window of ", to_string(sizes), " in ", x.type());
}

}  // namespace

Value reshape(const Value& x, const Dims& dims) {
  if (x.dims() == dims) return x;
  if (x.numel() != product(dims)) broken("cannot reshape ", x.type(), " to ", to_string(dims));
  return emit(Opcode::reshape, {x}, {x.dtype(), dims});
}

Value flatten(const Value& x) { return reshape(x, {x.numel()}); }
Value unsqueeze(const Value& x, int64_t dim) { return reshape(x, inserted(x.dims(), dim, 1)); }
Value squeeze(const Value& x, int64_t dim) { return reshape(x, drop(x.dims(), {dim})); }

Value transpose(const Value& x, const Dims& permutation) {
  const Dims identity = range(x.rank());
  if (permutation == identity) return x;
  expect(std::ranges::is_permutation(permutation, identity), "no permutation of ", x.type());
  return emit(Opcode::transpose, {x}, {x.dtype(), pick(x.dims(), permutation)},
              attr::Transpose{permutation});
}

Value move_dim(const Value& x, int64_t from, int64_t to) {
  return transpose(x, inserted(drop(range(x.rank()), {from}), to, from));
}

Value broadcast_in_dim(const Value& x, const Dims& dims, const Dims& mapping) {
  if (x.dims() == dims && mapping == range(x.rank())) return x;
  const auto fits = [&](int64_t size, int64_t dim) {
    return dim >= 0 && dim < std::ssize(dims) && (size == 1 || size == dims[dim]);
  };
  if (!std::ranges::equal(x.dims(), mapping, fits)) {
    broken("cannot broadcast ", x.type(), " to ", to_string(dims));
  }
  return emit(Opcode::broadcast_in_dim, {x}, {x.dtype(), dims}, attr::Broadcast{mapping});
}

Value broadcast_to(const Value& x, const Dims& dims) {
  if (x.dims() == dims) return x;
  return broadcast_in_dim(x, dims, range(std::ssize(dims) - x.rank(), std::ssize(dims)));
}

Value slice(const Value& x, const Dims& starts, const Dims& limits, const Dims& steps) {
  Dims dims;
  for (int64_t i = 0; i < x.rank(); ++i) {
    expect(
        0 <= starts.at(i) && starts[i] <= limits.at(i) && limits[i] <= x.size(i) && steps.at(i) > 0,
        "no slice ", starts[i], ":", limits.at(i), " in dimension ", i, " of ", x.type());
    dims.push_back((limits[i] - starts[i] + steps[i] - 1) / steps[i]);
  }
  if (dims == x.dims()) return x;
  return emit(Opcode::slice, {x}, {x.dtype(), dims}, attr::Slice{starts, limits, steps});
}

Value cropped(const Value& x, const Dims& sizes) {
  return slice(x, Dims(x.rank()), sizes, Dims(x.rank(), 1));
}

Value narrow(const Value& x, int64_t dim, int64_t start, int64_t length, int64_t step) {
  const int64_t limit = length == 0 ? start : start + (length - 1) * step + 1;
  return slice(x, with(Dims(x.rank()), dim, start), with(x.dims(), dim, limit),
               with(Dims(x.rank(), 1), dim, step));
}

Value dynamic_slice(const Value& x, const Values& starts, const Dims& sizes) {
  check_window(x, starts, sizes);
  if (sizes == x.dims()) return x;
  Values operands{x};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return emit(Opcode::dynamic_slice, operands, {x.dtype(), sizes}, attr::DynamicSlice{sizes});
}

Value dynamic_update_slice(const Value& x, const Value& update, const Values& starts) {
  check_window(x, starts, update.dims());
  expect(x.dtype() == update.dtype(), "cannot write ", update.type(), " into ", x.type());
  if (update.dims() == x.dims()) return update;
  Values operands{x, update};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return emit(Opcode::dynamic_update_slice, operands, x.type());
}

Value dynamic_narrow(const Value& x, int64_t dim, const Value& start, int64_t length) {
  Values starts(x.rank(), scalar(i32, 0));
  starts[dim] = start;
  return dynamic_slice(x, starts, with(x.dims(), dim, length));
}

Value concatenate(const Values& parts, int64_t dim) {
  expect(!parts.empty() && dim >= 0 && dim < parts[0].rank(), "nothing to concatenate");
  Type type{parts[0].dtype(), with(parts[0].dims(), dim, 0)};
  int64_t total = 0;
  for (const Value& part : parts) {
    total += part.size(dim);
    expect(Type{part.dtype(), with(part.dims(), dim, 0)} == type, "cannot concatenate ",
           parts[0].type(), " and ", part.type());
  }
  if (parts.size() == 1) return parts[0];
  type.dims[dim] = total;
  return emit(Opcode::concatenate, parts, type, attr::Concatenate{dim});
}

Value stack(const Values& parts, int64_t dim) {
  Values layers;
  for (const Value& part : parts) layers.push_back(unsqueeze(part, dim));
  return concatenate(layers, dim);
}

Value pad(const Value& x, const Operand& fill, const Dims& low, const Dims& high, Dims interior) {
  interior.resize(x.rank());
  const Dims none(x.rank());
  if (low == none && high == none && interior == none) return x;
  expect(std::ssize(low) == x.rank() && std::ssize(high) == x.rank(), "cannot pad ", x.type());
  Dims dims;
  for (int64_t i = 0; i < x.rank(); ++i) {
    expect(interior[i] >= 0, "negative interior padding");
    dims.push_back(low[i] + high[i] + x.size(i) +
                   std::max<int64_t>(x.size(i) - 1, 0) * interior[i]);
  }
  return emit(Opcode::pad, {x, scalar(x.dtype(), fill)}, {x.dtype(), dims},
              attr::Pad{low, high, interior});
}

Value pad_dim(const Value& x, const Operand& fill, int64_t dim, int64_t low, int64_t high,
              int64_t interior) {
  const Dims none(x.rank());
  return pad(x, fill, with(none, dim, low), with(none, dim, high), with(none, dim, interior));
}

Value reverse(const Value& x, const Dims& dims) {
  return dims.empty() ? x : emit(Opcode::reverse, {x}, x.type(), attr::Reverse{dims});
}

Value gather(const Value& x, const Value& indices, const Addressing& addressing) {
  const Dims dims = addressed_dims(x, indices, addressing);
  if (x.numel() == 0 || product(dims) == 0) return zeros(dims, x.dtype());
  Dims sizes = x.dims();
  for (int64_t dim : join(addressing.indexed, addressing.batch)) sizes.at(dim) = 1;
  return emit(Opcode::gather, {x, indices}, {x.dtype(), dims},
              attr::Gather{indexing_of(std::ssize(dims), indices, addressing), sizes});
}

Value scatter(const Value& x, const Value& indices, const Value& updates,
              const Addressing& addressing, const Combiner& combine) {
  expect(updates.type() == Type{x.dtype(), addressed_dims(x, indices, addressing)},
         "cannot scatter ", updates.type(), " into ", x.type(), " at ", indices.type());
  if (x.numel() == 0 || updates.numel() == 0) return x;
  const Type element{x.dtype(), {}};
  Block body = Builder::current().region({element, element}, [&](const Values& pair) {
    return Values{combine ? combine(pair[0], pair[1]) : pair[1]};
  });
  return emit(Opcode::scatter, {x, indices, updates}, x.type(),
              attr::Scatter{indexing_of(updates.rank(), indices, addressing)}, {std::move(body)});
}

}  // namespace systole::hlo

#include "lowering/linalg/linalg.h"

#include <algorithm>
#include <numbers>

#include "hlo/linalg.h"

namespace systole::lowering::linalg {

void require_matrices(const Values& matrices) {
  const DType dtype = matrices[0].dtype();
  require(real_type(dtype) == f32 || real_type(dtype) == f64, "not implemented for ", dtype);
  // libtpu aborts on the quotient and on the magnitude of a complex128.
  require(dtype != c128 || facts().has_ieee_float64, "a TPU has no complex128 linear algebra");
  for (const Value& a : matrices) {
    require(a.rank() >= 2, "expected at least 2 dimensions, but got ", a.type());
    require(a.dtype() == dtype, "dtypes differ: ", dtype, " and ", a.dtype());
  }
}

void require_square(const Value& a) {
  require_matrices({a});
  require(a.size(-2) == a.size(-1), "expected square matrices, but got ", a.type());
}

bool is_vector_for(const Value& a, const Value& b) {
  return b.rank() == 1 || b.dims() == batched(a, {a.size(-2)});
}

double epsilon(DType dtype) { return real_type(dtype) == f64 ? 0x1p-52 : 0x1p-23; }

Dims batch_of(const Value& a) { return pick(a.dims(), range(a.rank() - 2)); }
Dims batched(const Value& a, const Dims& sizes) { return join(batch_of(a), sizes); }

Value batched_with(const Value& a, const Value& other) {
  return broadcast_to(a,
                      join(broadcast_dims(batch_of(a), batch_of(other)), {a.size(-2), a.size(-1)}));
}

Value per_matrix(const Value& x) { return reshape(x, join(x.dims(), {1, 1})); }
Value as_row(const Value& x) { return unsqueeze(x, x.rank() - 1); }
Value as_column(const Value& x) { return unsqueeze(x, x.rank()); }

Tensor column_major(const Value& a) {
  return laid_out(a, join(range(a.rank() - 2), {a.rank() - 1, a.rank() - 2}));
}

Value omitted(DType dtype) { return zeros({0}, dtype); }

Value row_index(const Value& a) { return iota({a.size(-2), 1}, 0); }
Value column_index(const Value& a) { return iota({1, a.size(-1)}, 1); }

Value identity(const Dims& dims, DType dtype) {
  const int64_t rank = std::ssize(dims);
  return (iota(dims, rank - 2) == iota(dims, rank - 1)).to(dtype);
}

Value diagonal(const Value& a) {
  const int64_t size = std::min(a.size(-2), a.size(-1));
  const Value square = top_left(a, size, size);
  return sum(select(row_index(square) == column_index(square), square, 0), {a.rank() - 2});
}

Value triangle(const Value& a, bool upper, bool unit) {
  const Value row = row_index(a), column = column_index(a);
  const Value kept = select(upper ? row <= column : row >= column, a, 0);
  return unit ? select(row == column, 1, kept) : kept;
}

Value transposed(const Value& a) { return move_dim(a, a.rank() - 1, a.rank() - 2); }
Value adjoint(const Value& a) { return conj(transposed(a)); }

Value hermitian(const Value& a, bool upper) {
  const Value row = row_index(a), column = column_index(a);
  return select(row == column, real(a).to(a.dtype()),
                select(upper ? row < column : row > column, a, adjoint(a)));
}

Value top_left(const Value& a, int64_t rows, int64_t columns) {
  return cropped(a, batched(a, {rows, columns}));
}

Value rows_at(const Value& a, const Value& start, int64_t count) {
  return dynamic_narrow(a, a.rank() - 2, start, count);
}

Value columns_at(const Value& a, const Value& start, int64_t count) {
  return dynamic_narrow(a, a.rank() - 1, start, count);
}

Value pick_row(const Value& a, const Value& position) {
  if (position.rank() == 0) return rows_at(a, position);
  return sum(select(row_index(a) == position, a, 0), {a.rank() - 2}, true);
}

Value swap_rows(const Value& a, const Value& first, const Value& second) {
  const Value row = row_index(a);
  return select(row == first, pick_row(a, second), select(row == second, pick_row(a, first), a));
}

Value permute_rows(const Value& a, const Value& order) {
  const Value rows = batched_with(a, order);
  const Dims batch = range(rows.rank() - 2);
  return gather(rows, batched_with(order, a), {{rows.rank() - 2}, batch, batch});
}

Value unpermute_rows(const Value& a, const Value& order) {
  const Value position = row_index(order);
  const Value inverse = sum(select(order == transposed(position), position, 0), {order.rank() - 2});
  return permute_rows(a, as_column(inverse));
}

Value times(const Value& a, const Value& b) {
  const Value left = batched_with(a, b), right = batched_with(b, a);
  if (left.numel() == 0 || right.numel() == 0) {
    return zeros(batched(left, {a.size(-2), b.size(-1)}), a.dtype());
  }
  return xla::precise_matmul(left, right);
}

Value scaled(const Value& x, const Value& factor) {
  return is_complex(x.dtype()) ? complex(real(x) * factor, imag(x) * factor) : x * factor;
}

Value scale_of(const Value& x, const Dims& dims) {
  // The reciprocal must not be denormal, and a TPU's float64 has the range of a float32.
  const int limit = real_type(x.dtype()) == f64 && facts().has_ieee_float64 ? 1000 : 100;
  const Value largest = maximum(amax(abs(x), dims, true), 0);
  return power(2, clamp(floor(log(largest) * std::numbers::log2e), -limit, limit));
}

Value pivot_size(const Value& x) {
  const Value size = is_complex(x.dtype()) ? abs(real(x)) + abs(imag(x)) : abs(x);
  return select(is_nan(size), 0, size);
}

Value largest_row(const Value& column) {
  const Dims rows{column.rank() - 2};
  return amin(select(column == amax(column, rows, true), row_index(column), INT32_MAX), rows, true);
}

Value first_true(const Value& flags) {
  const int64_t last = flags.rank() - 1;
  const Value first = amin(select(flags, iota(flags.dims(), last) + 1, INT32_MAX), {last});
  return select(first == INT32_MAX, 0, first);
}

void check_info(const Value& info, const std::string& message) {
  raise_if(info != 0, ErrorKind::linalg, message, info);
}

}  // namespace systole::lowering::linalg

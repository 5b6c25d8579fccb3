#pragma once

#include "lowering/core/lowering.h"

// What the linear algebra lowerings share. A matrix is the last two dimensions of a value.
namespace systole::lowering::linalg {

// Fails unless all are matrices of one dtype that LAPACK and the target have.
void require_matrices(const Values& matrices);
void require_square(const Value& a);
// Whether PyTorch's solvers take `b` for a batch of vectors.
bool is_vector_for(const Value& a, const Value& b);
// The spacing of floats just above one.
double epsilon(DType dtype);

Dims batch_of(const Value& a);
// The shape of a batch like `a`'s, of matrices or vectors of this size.
Dims batched(const Value& a, const Dims& sizes);
// `a`, broadcast to the batch that it has in common with `other`.
Value batched_with(const Value& a, const Value& other);
// A value for each matrix, in a shape that broadcasts against matrices.
Value per_matrix(const Value& x);
// A batch of vectors as matrices of one row, or of one column.
Value as_row(const Value& x);
Value as_column(const Value& x);
// LAPACK's layout, which PyTorch's results have.
Tensor column_major(const Value& a);
// The empty tensor that stands for a result that was not asked for.
Value omitted(DType dtype);

// Each element's row and column, in shapes that broadcast against `a`.
Value row_index(const Value& a);
Value column_index(const Value& a);
Value identity(const Dims& dims, DType dtype);
Value diagonal(const Value& a);
// The other triangle is zero, and with `unit` the diagonal is one.
Value triangle(const Value& a, bool upper, bool unit = false);
Value transposed(const Value& a);
Value adjoint(const Value& a);
// The Hermitian matrix of which `a` holds one triangle.
Value hermitian(const Value& a, bool upper);
Value top_left(const Value& a, int64_t rows, int64_t columns);
// `count` rows or columns, from a position that is known only at run time.
Value rows_at(const Value& a, const Value& start, int64_t count = 1);
Value columns_at(const Value& a, const Value& start, int64_t count = 1);
// Here the positions may differ from matrix to matrix: see `per_matrix`.
Value pick_row(const Value& a, const Value& position);
Value swap_rows(const Value& a, const Value& first, const Value& second);
// Row i of the result is row order[i] of `a`, or the reverse. `order` is a column.
Value permute_rows(const Value& a, const Value& order);
Value unpermute_rows(const Value& a, const Value& order);

// The product at full precision. Batches broadcast.
Value times(const Value& a, const Value& b);
// `x`, which may be complex, times a real factor.
Value scaled(const Value& x, const Value& factor);
// A power of two near the largest magnitude over `dims`, which are kept. Dividing by it is exact,
// and keeps sums of squares in range.
Value scale_of(const Value& x, const Dims& dims);
// The size by which LAPACK chooses pivots, with zero for NaN.
Value pivot_size(const Value& x);
// The first row in which a column is largest.
Value largest_row(const Value& column);

// For each vector, the position of its first true element counted from one, or else zero.
Value first_true(const Value& flags);
// Raises LinAlgError where `info` is not zero. A "{}" in the message stands for it.
void check_info(const Value& info, const std::string& message);

// Solves `a` x = `b`, reading one triangle of `a`. Batches broadcast.
Value solve_triangular(const Value& a, const Value& b, bool upper, bool unit = false);

// Q and R, with this many columns of Q: the rows of `a`, or the lesser of its sizes.
std::array<Value, 2> qr(const Value& a, int64_t columns);

// a = u diag(s) v^H
struct Svd {
  Value u, s, v;
};
// Without `vectors`, only `s` is defined.
Svd svd(const Value& a, bool full, bool vectors);

}  // namespace systole::lowering::linalg

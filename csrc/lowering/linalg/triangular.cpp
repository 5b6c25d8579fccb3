// Triangular systems, and Cholesky's factorisation.
#include "hlo/linalg.h"
#include "lowering/linalg/linalg.h"

namespace systole::lowering::linalg {
namespace {

// XLA multiplies by the inverses of diagonal blocks. That is less accurate than substitution, and
// pays only for matrices larger than this.
constexpr int64_t kLargestSubstituted = 64;

Value substitute(const Value& a, const Value& b, bool upper, bool unit) {
  const int64_t n = a.size(-1);
  return for_loop(n, {b}, [&](const Value& step, const Values& now) {
    const Value j = upper ? n - 1 - step : step, row = row_index(b), column = columns_at(a, j);
    const Value solved = unit ? rows_at(now[0], j) : rows_at(now[0], j) / rows_at(column, j);
    const Value rest = select(upper ? row < j : row > j, now[0] - column * solved, now[0]);
    return Values{select(row == j, solved, rest)};
  })[0];
}

Tensor solve_on_side(const Tensor& a, const Tensor& b, bool upper, bool left, bool unit) {
  require_matrices({a, b});
  return column_major(
      left ? solve_triangular(a, b, upper, unit)
           : transposed(solve_triangular(transposed(a), transposed(b), !upper, unit)));
}

Tensors triangular_solve(const Tensor& b, const Tensor& a, bool upper, bool transpose, bool unit) {
  require_matrices({a, b});
  return {column_major(
              solve_triangular(transpose ? transposed(a) : Value(a), b, upper != transpose, unit)),
          column_major(batched_with(a, b))};
}

// The lower factor and LAPACK's `info`. XLA tells only whether a matrix is positive definite, so a
// bisection looks for the first leading minor that is not. It ends after one round if all are.
std::array<Value, 2> factor_positive_definite(const Value& a) {
  const int64_t n = a.size(-1);
  const Value none = zeros(batch_of(a), i32);
  if (a.numel() == 0) return {a, none};
  const Value extent = maximum(row_index(a), column_index(a));
  const Values found = while_loop(
      {none, none + (n + 1), none + n, full_like(a, kNaN)},
      [](const Values& now) { return any(now[1] - now[0] > 1); },
      [&](const Values& now) {
        const Value &good = now[0], &bad = now[1], &order = now[2];
        const Value inside = extent < per_matrix(order);
        const Value factor = xla::cholesky(select(inside, a, identity(a.dims(), a.dtype())));
        const Value works = amin(real(diagonal(factor)) > 0, {a.rank() - 2});
        const Value low = select(works, order, good), high = select(works, bad, order);
        return Values{low, high, (low + high) / 2,
                      select(per_matrix(works) & inside, factor, now[3])};
      });
  return {triangle(found[3], false), select(found[1] > n, 0, found[1])};
}

Tensors checked_cholesky(const Tensor& self, bool upper, bool check_errors) {
  require_square(self);
  const auto [factor, info] = factor_positive_definite(hermitian(self, upper));
  if (check_errors) {
    check_info(info,
               "cholesky: The factorization could not be completed because the input is not "
               "positive-definite (the leading minor of order {} is not positive-definite).");
  }
  return {column_major(upper ? adjoint(factor) : factor), info};
}

Tensor cholesky_solve(const Tensor& b, const Tensor& factor, bool upper) {
  require_matrices({factor, b});
  const Value lower = upper ? adjoint(factor) : Value(factor);
  return column_major(solve_triangular(adjoint(lower), solve_triangular(lower, b, false), true));
}

Tensor cholesky_inverse(const Tensor& factor, bool upper) {
  require_square(factor);
  check_info(first_true(diagonal(factor) == 0),
             "cholesky_inverse: The diagonal element {} is zero, the inversion could not be "
             "completed because the input matrix is singular.");
  const Value inverse = solve_triangular(upper ? adjoint(factor) : Value(factor),
                                         identity(factor.dims(), factor.dtype()), false);
  return column_major(hermitian(times(adjoint(inverse), inverse), upper));
}

const Lowerings lowerings{
    {"linalg_solve_triangular", solve_on_side},
    {"triangular_solve", triangular_solve},
    {"linalg_cholesky_ex", checked_cholesky},
    {"cholesky",
     [](const Tensor& self, bool upper) { return checked_cholesky(self, upper, true)[0]; }},
    {"_cholesky_solve_helper", cholesky_solve},
    {"cholesky_inverse", cholesky_inverse},
};

}  // namespace

Value solve_triangular(const Value& a, const Value& b, bool upper, bool unit) {
  require(a.size(-2) == a.size(-1) && a.size(-1) == b.size(-2), "cannot solve ", a.type(), " for ",
          b.type());
  Value right = batched_with(b, a);
  if (right.numel() == 0) return right;
  if (a.size(-1) <= kLargestSubstituted) return substitute(a, right, upper, unit);
  const Value left = triangle(a, upper, unit);
  return select(per_matrix(first_true(diagonal(left) == 0) != 0), kNaN,
                xla::triangular_solve(batched_with(left, b), right, upper));
}

}  // namespace systole::lowering::linalg

// LU factorisation with partial pivoting, and what is built on it: solves, inverses, determinants.
#include <algorithm>

#include "lowering/core/strides.h"
#include "lowering/linalg/linalg.h"

namespace systole::lowering::linalg {
namespace {

// Columns are eliminated one by one inside a panel this wide, and by a matmul outside it.
constexpr int64_t kPanel = 64;

struct Lu {
  Value factors;
  // As in LAPACK: step i exchanged row i with row pivots[i], counted from one.
  Value pivots;
  // A column: row i of the product of the factors is row order[i] of the matrix.
  Value order;

  Value info() const { return first_true(diagonal(factors) == 0); }
};

Value unmoved(const Value& a) { return broadcast_to(row_index(a), batched(a, {a.size(-2), 1})); }

// Eliminates `count` columns of `panel`, whose first has its diagonal element in row `offset`.
Lu eliminate(const Value& panel, const Value& pivots, const Value& offset, int64_t count) {
  const Values done =
      for_loop(count, {panel, pivots, unmoved(panel)}, [&](const Value& j, const Values& now) {
        const Value row = row_index(panel), column = column_index(panel), top = offset + j;
        const Value best = largest_row(select(row >= top, pivot_size(columns_at(now[0], j)), -1));
        const Value a = swap_rows(now[0], top, best);
        const Value leading = rows_at(a, top), pivot = columns_at(leading, j);
        const Value ratios = columns_at(a, j) / select(pivot == 0, 1, pivot);
        const Value reduced = select(column == j, ratios, a - ratios * leading);
        return Values{
            select((row > top) & (column >= j), reduced, a),
            select(iota({pivots.size(-1)}, 0) == top, squeeze(best, best.rank() - 1) + 1, now[1]),
            swap_rows(now[2], top, best)};
      });
  return {done[0], done[1], done[2]};
}

// Each round works on the whole matrix under a mask, so that one loop body serves them all.
Lu eliminate_panels(const Value& a, int64_t steps) {
  const Values done = for_loop(
      steps / kPanel, {a, zeros(batched(a, {steps}), i32), unmoved(a)},
      [&](const Value& round, const Values& now) {
        const Value start = round * kPanel;
        const Lu panel = eliminate(columns_at(now[0], start, kPanel), now[1], start, kPanel);
        const Value swapped = permute_rows(now[0], panel.order);
        const Value below = row_index(a) >= start + kPanel;
        const Value beyond = column_index(a) >= start + kPanel;
        Values corner(a.rank(), scalar(i32, 0));
        corner.back() = start;
        const Value placed = dynamic_update_slice(swapped, panel.factors, corner);
        const Value band = rows_at(placed, start, kPanel);
        const Value upper = solve_triangular(columns_at(band, start, kPanel), band, false, true);
        const Value reduced = select(below & beyond, placed - times(panel.factors, upper), placed);
        std::swap(corner[a.rank() - 2], corner.back());
        return Values{dynamic_update_slice(reduced, select(beyond, upper, band), corner),
                      panel.pivots, permute_rows(now[2], panel.order)};
      });
  return {done[0], done[1], done[2]};
}

Lu factorize(const Value& a) {
  const int64_t m = a.size(-2), n = a.size(-1), steps = std::min(m, n);
  const Value no_pivots = zeros(batched(a, {steps}), i32);
  if (a.numel() == 0) return {a, no_pivots, unmoved(a)};
  if (steps <= kPanel) return eliminate(a, no_pivots, scalar(i32, 0), steps);
  // Rows of zeros at the end are never chosen as pivots.
  const int64_t spare = (kPanel - steps % kPanel) % kPanel;
  const Lu lu = eliminate_panels(
      pad(a, 0, Dims(a.rank()), join(Dims(a.rank() - 2), {spare, spare})), steps + spare);
  return {top_left(lu.factors, m, n), narrow(lu.pivots, a.rank() - 2, 0, steps),
          top_left(lu.order, m, 1)};
}

// The factorisation that a user hands in.
Lu from_pivots(const Tensor& factors, const Tensor& pivots) {
  const int64_t m = factors.size(-2), steps = std::min(m, factors.size(-1));
  require(pivots.type() == Type{i32, batched(factors, {steps})}, "the pivots do not fit");
  if (pivots.numel() == 0) return {factors, pivots, unmoved(factors)};
  raise_if((pivots < 1) | (pivots > m), ErrorKind::runtime,
           concat("LU pivots must be between 1 and ", m,
                  ", but one is {}. Did you properly pass the result of lu_factor?"),
           pivots);
  const Values order = for_loop(steps, {unmoved(factors)}, [&](const Value& j, const Values& now) {
    return Values{swap_rows(now[0], j, columns_at(as_row(pivots), j) - 1)};
  });
  return {factors, pivots, order[0]};
}

// Solves A x = b or, if not `left`, x A = b. With `use_adjoint`, A^H stands in for A.
Value solve(const Lu& lu, const Value& b, bool left, bool use_adjoint) {
  if (!left) return adjoint(solve(lu, adjoint(b), true, !use_adjoint));
  require(b.size(-2) == lu.factors.size(-1), "cannot solve ", lu.factors.type(), " for ", b.type());
  const Value a = use_adjoint ? adjoint(lu.factors) : lu.factors;
  const Value y =
      solve_triangular(a, use_adjoint ? b : permute_rows(b, lu.order), false, !use_adjoint);
  const Value x = solve_triangular(a, y, true, use_adjoint);
  return use_adjoint ? unpermute_rows(x, lu.order) : x;
}

Lu factorize_if(const Tensor& a, bool pivot) {
  require_matrices({a});
  require(pivot, "LU without pivoting is not implemented");
  return factorize(a);
}

Tensors lu_factor(const Tensor& a, bool pivot, bool check_errors) {
  const Lu lu = factorize_if(a, pivot);
  if (check_errors) {
    raise_if(lu.info() != 0, ErrorKind::runtime,
             "linalg.lu_factor_ex: diagonal element {} of U is zero, and using it on lu_solve "
             "would result in a division by zero.",
             lu.info());
  }
  return {column_major(lu.factors), lu.pivots, lu.info()};
}

Values unpack(const Lu& lu) {
  const Value& a = lu.factors;
  const int64_t m = a.size(-2), n = a.size(-1), steps = std::min(m, n);
  return {lu.order.defined() ? (row_index(a) == transposed(lu.order)).to(a.dtype())
                             : omitted(a.dtype()),
          triangle(top_left(a, m, steps), false, true), triangle(top_left(a, steps, n), true)};
}

Values lu_unpack(const Tensor& factors, const Tensor& pivots, bool with_data, bool with_pivots) {
  require(factors.rank() >= 2, "expected matrices");
  Values parts = unpack(with_pivots ? from_pivots(factors, pivots) : Lu{factors});
  if (!with_data) parts[1] = parts[2] = omitted(factors.dtype());
  return parts;
}

Tensor lu_solve(const Tensor& factors, const Tensor& pivots, const Tensor& b, bool left,
                bool use_adjoint) {
  require_matrices({factors, b});
  require_square(factors);
  const Value x = solve(from_pivots(factors, pivots), b, left, use_adjoint);
  return left ? column_major(x) : Tensor(x);
}

Tensors solve_system(const Tensor& a, const Tensor& b, bool left, bool check_errors) {
  require_square(a);
  const bool vector = is_vector_for(a, b);
  const Value right = vector ? as_column(b) : Value(b);
  require_matrices({a, right});
  require(left || !vector, "a vector can only be solved for from the left");
  const Lu lu = factorize(a);
  if (check_errors) {
    check_info(lu.info(),
               "linalg.solve_ex: The solver failed because the input matrix is singular.");
  }
  const Value columns = solve(lu, right, left, false),
              x = vector ? squeeze(columns, columns.rank() - 1) : columns;
  return {left && x.rank() >= 2 ? column_major(x) : Tensor(x), column_major(lu.factors), lu.pivots,
          lu.info()};
}

Tensors inverse(const Tensor& a, bool check_errors) {
  require_square(a);
  const Lu lu = factorize(a);
  if (check_errors) {
    check_info(lu.info(),
               "linalg.inv_ex: The diagonal element {} is zero, the inversion could not be "
               "completed because the input matrix is singular.");
  }
  return {column_major(solve(lu, identity(a.dims(), a.dtype()), true, false)), lu.info()};
}

// PyTorch's derivatives of determinants expect the factors of the transpose of a real, contiguous
// matrix, since that is what LAPACK can take without a copy.
Lu factorize_for_determinant(const Tensor& a) {
  require_square(a);
  return factorize(is_contiguous(a) && !is_complex(a.dtype()) ? transposed(a) : Value(a));
}

// The product of `elements`, times the sign of the permutation.
Value signed_product(const Value& elements, const Value& pivots) {
  const int64_t last = pivots.rank() - 1;
  return prod(select(pivots == iota(pivots.dims(), last) + 1, elements, -elements), {last});
}

Tensors det(const Tensor& a) {
  const Lu lu = factorize_for_determinant(a);
  return {signed_product(diagonal(lu.factors), lu.pivots), column_major(lu.factors), lu.pivots};
}

Tensors slogdet(const Tensor& a) {
  const Lu lu = factorize_for_determinant(a);
  const Value elements = diagonal(lu.factors);
  const Value signs =
      is_complex(a.dtype()) ? sign(elements) : select(is_nan(elements), 0, sign(elements));
  return {signed_product(signs, lu.pivots), sum(log(abs(elements)), {a.rank() - 2}),
          column_major(lu.factors), lu.pivots};
}

const Lowerings lowerings{
    {"linalg_lu_factor_ex", lu_factor},
    {"linalg_lu", [](const Tensor& a, bool pivot) { return unpack(factorize_if(a, pivot)); }},
    {"lu_unpack", lu_unpack},
    {"linalg_lu_solve", lu_solve},
    {"_linalg_solve_ex", solve_system},
    {"linalg_inv_ex", inverse},
    {"_linalg_det", det},
    {"_linalg_slogdet", slogdet},
};

}  // namespace
}  // namespace systole::lowering::linalg

// Bunch and Kaufman's factorisation of symmetric and Hermitian matrices, in LAPACK's format: D has
// blocks of one row or two, and both pivots of a pair are negative.
#include "lowering/linalg/linalg.h"

namespace systole::lowering::linalg {
namespace {

// (1 + sqrt(17)) / 8, which minimises the bound on the growth of elements.
constexpr double kThreshold = 0.6403882032022076;

// The element across the diagonal from `x`.
Value mirrored(const Value& x, bool is_hermitian) { return is_hermitian ? conj(x) : x; }

// The first unknown of [[own, toward], [back, other]] y = [x, other_x] where `paired`, and of
// own y = x elsewhere. Dividing first keeps the determinant in range.
Value solve_block(const Value& paired, const Value& own, const Value& toward, const Value& back,
                  const Value& other, const Value& x, const Value& other_x) {
  const Value ratio = other / back;
  return select(paired, (ratio * (x / toward) - other_x / back) / (ratio * (own / toward) - 1),
                x / own);
}

struct Pivot {
  Value row, paired, singular;
};

Pivot choose_pivot(const Value& a, const Value& k) {
  const Dims rows{a.rank() - 2};
  const Value row = row_index(a), sizes = pivot_size(columns_at(a, k)), own = rows_at(sizes, k);
  const Value below = select(row > k, sizes, 0), largest = amax(below, rows, true);
  const Value rival = largest_row(below), rivals = pivot_size(transposed(pick_row(a, rival)));
  const Value across = amax(select((row >= k) & (row != rival), rivals, 0), rows, true);
  const Value stays =
      (own >= kThreshold * largest) | (own >= kThreshold * largest * (largest / across));
  return {select(stays, k, rival), ~stays & (pick_row(rivals, rival) < kThreshold * across),
          maximum(own, largest) == 0};
}

// Eliminates column k, and with a pair the next one too. The rest of `a` stays symmetric.
Value eliminate(const Value& before, const Value& k, const Pivot& pivot, bool is_hermitian) {
  const Value row = row_index(before), column = column_index(before);
  const Value last = k + pivot.paired.to(i32);
  const Value moved = transposed(swap_rows(transposed(before), last, pivot.row));
  const Value a = select(column >= k, swap_rows(moved, last, pivot.row), moved);
  const Value x = columns_at(a, k), y = columns_at(a, k + 1);
  const Value p = rows_at(x, k), q = rows_at(x, k + 1), r = rows_at(y, k + 1);
  const Value q_mirrored = mirrored(q, is_hermitian);
  const Value first = solve_block(pivot.paired, p, q, q_mirrored, r, x, y);
  const Value second = solve_block(pivot.paired, r, q_mirrored, q, p, y, x);
  const auto outer = [&](const Value& factor, const Value& z) {
    return factor * transposed(mirrored(z, is_hermitian));
  };
  Value rest = a - outer(first, x) - select(pivot.paired, outer(second, y), 0);
  if (is_hermitian) rest = select(row == column, real(rest).to(a.dtype()), rest);
  return select((row > last) & (column >= k) & ~pivot.singular,
                select(column == k, first, select(column == last, second, rest)), a);
}

Tensors ldl_factor(const Tensor& self, bool is_hermitian, bool check_errors) {
  require_square(self);
  const int64_t n = self.size(-1);
  const Value row = row_index(self), column = column_index(self);
  // Pivots and flags are kept as rows.
  Values state{
      is_hermitian ? hermitian(self, false) : select(row >= column, self, transposed(self)),
      zeros(batched(self, {1, n}), i32), zeros(batched(self, {1, n}), pred)};
  if (self.numel() > 0) {
    state = for_loop(n, state, [&](const Value& k, const Values& now) {
      // The second column of a pair has its pivot already.
      const Value due = columns_at(now[1], k) == 0;
      const Pivot pivot = choose_pivot(now[0], k);
      const Value block = due & (column >= k) & (column <= k + pivot.paired.to(i32));
      return Values{select(due, eliminate(now[0], k, pivot, is_hermitian), now[0]),
                    select(block, select(pivot.paired, -1 - pivot.row, pivot.row + 1), now[1]),
                    select(block, pivot.singular, now[2])};
    });
  }
  const Value info = first_true(squeeze(state[2], self.rank() - 2));
  if (check_errors) check_info(info, "linalg.ldl_factor_ex: The diagonal element {} of D is zero.");
  return {column_major(triangle(state[0], false)), squeeze(state[1], self.rank() - 2), info};
}

Tensor ldl_solve(const Tensor& factors, const Tensor& given, const Tensor& b, bool is_hermitian) {
  require_matrices({factors, b});
  require_square(factors);
  const int64_t n = factors.size(-1), dim = factors.rank() - 2;
  require(is_integer(given.dtype()) && given.dims() == batched(factors, {n}) && b.size(-2) == n,
          "sizes differ");
  if (batched_with(b, factors).numel() == 0) return batched_with(b, factors);
  const Value pivots = as_column(given.to(i32)), paired = pivots < 0;
  raise_if((pivots == 0) | (pivots > n) | (pivots < -n), ErrorKind::runtime,
           concat("LDL pivots must be between 1 and ", n,
                  " in size, but one is {}. Did you properly pass the result of ldl_factor?"),
           pivots);
  const Value opens = paired & (scan(paired.to(i32), 0, dim, std::plus<>()) % 2 == 1);
  const Value row = row_index(factors), column = column_index(factors);
  const Value in_block = transposed(opens) & (row == column + 1);

  // LAPACK leaves out the later exchanges from each column of L. With them, P A P^T = L D L^T.
  const Value partners = select(opens, row, abs(pivots) - 1);
  const Value block_starts = row - (paired & ~opens).to(i32);
  const Values standard = for_loop(
      n, {select(in_block, 0, factors), broadcast_to(row, pivots.dims())},
      [&](const Value& k, const Values& now) {
        const Value partner = rows_at(partners, k);
        return Values{
            select(column < rows_at(block_starts, k), swap_rows(now[0], k, partner), now[0]),
            swap_rows(now[1], k, partner)};
      });
  const Value &lower = standard[0], &order = standard[1];

  const auto of_partner = [&](const Value& x) {
    const int64_t rows = x.rank() - 2;
    return select(opens, pad_dim(x, 0, rows, -1, 1), pad_dim(x, 0, rows, 1, -1));
  };
  const Value own = as_column(diagonal(factors));
  const Value links = as_column(sum(select(in_block, factors, 0), {dim}));
  const Value toward = select(opens, mirrored(links, is_hermitian), of_partner(links));
  const Value y = solve_triangular(lower, permute_rows(b, order), false, true);
  const Value z = solve_block(paired, own, toward, mirrored(toward, is_hermitian), of_partner(own),
                              y, of_partner(y));
  return column_major(unpermute_rows(
      solve_triangular(transposed(mirrored(lower, is_hermitian)), z, true, true), order));
}

const Lowerings lowerings{
    {"linalg_ldl_factor_ex", ldl_factor},
    {"linalg_ldl_solve", ldl_solve},
};

}  // namespace
}  // namespace systole::lowering::linalg

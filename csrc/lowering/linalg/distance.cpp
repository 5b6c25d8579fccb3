// Distances between all pairs of rows.
#include <bit>

#include "lowering/core/alternatives.h"
#include "lowering/linalg/linalg.h"

namespace systole::lowering::linalg {
namespace {

// Each formula here takes the order `p` as a double if that is 0, 1, 2 or not finite, and otherwise
// as a Tensor.
void require_order(double p) { require(p >= 0, "expected p >= 0"); }
void require_order(const Tensor& p) {
  guard_not_negative(p, "cdist and pdist only support non-negative p values");
}

template <class Order>
void require_points(const Values& points, const Order& p) {
  require_matrices(points);
  require_order(p);
  require(!is_complex(points[0].dtype()), "expected real points");
  require(points.front().size(-1) == points.back().size(-1), "the points differ in length");
}

// [..., n, k] and [..., m, k] give [..., n, m, k].
Value differences(const Value& a, const Value& b) {
  return unsqueeze(a, a.rank() - 1) - unsqueeze(b, b.rank() - 2);
}

// The rows of a matrix, or of a batch of them, that one step works on.
using TakeRows = std::function<Value(const Value&)>;

// The rows of the result, each from a row of `a` and all of `b`. XLA may store all the differences
// that one step reduces, so a step takes a limited number of rows. The last is moved back to fit.
Value by_rows(const Value& a, const Value& b, int64_t columns,
              const std::function<Value(const TakeRows&)>& rows_of_result) {
  constexpr int64_t kMostDifferences = 1 << 22, kFewestRows = 8;
  const Dims batch =
      broadcast_dims(pick(a.dims(), range(a.rank() - 2)), pick(b.dims(), range(b.rank() - 2)));
  const int64_t count = a.size(-2), per_row = product(batch) * b.size(-2) * b.size(-1);
  const auto fitting = static_cast<uint64_t>(kMostDifferences / std::max<int64_t>(per_row, 1));
  const int64_t rows = std::max(static_cast<int64_t>(std::bit_floor(fitting)), kFewestRows);
  if (count <= rows || per_row == 0) return rows_of_result(std::identity());
  const Value empty = zeros(join(batch, {count, columns}), a.dtype());
  return for_loop(divide_up(count, rows), {empty}, [&](const Value& step, const Values& now) {
    Values starts(empty.rank(), scalar(i32, 0));
    const Value& start = starts[batch.size()] = minimum(step * rows, count - rows);
    const Value part = rows_of_result(
        [&](const Value& x) { return dynamic_narrow(x, x.rank() - 2, start, rows); });
    return Values{dynamic_update_slice(now[0], part, starts)};
  })[0];
}

Value norm(const Value& x, double p) {
  const Dims last{x.rank() - 1};
  if (p == 0) return sum(minimum(ceil(abs(x)), 1), last);
  if (p == 1) return sum(abs(x), last);
  if (p == 2) return sqrt(sum(x * x, last));
  return reduce(abs(x), 0, last, maximum);
}

Value norm(const Value& x, const Tensor& p) {
  return power(sum(power(abs(x), constant_until_changed(p, x.dtype())), {x.rank() - 1}),
               root_for(p, x.dtype()));
}

// The gradient of `norm`, which is zero where it does not exist.
Value norm_slope(const Value& x, const Value& norm, double p) {
  if (p == 0) return zeros_like(x);
  if (p == 1) return sign(x);
  if (p == 2) return select(norm == 0, 0, x / norm);
  return select(abs(x) == norm, sign(x), 0);
}

Value norm_slope(const Value& x, const Value& norm, const Tensor& p) {
  const Value exponent =
      constant_until_changed(p, x.dtype(), [](auto numbers) { return numbers[0] - 1; });
  return select((norm == 0) | (x == 0), 0, sign(x) * power(abs(x) / norm, exponent));
}

template <class Order>
Value cdist(const Tensor& a, const Tensor& b, const Order& p, std::optional<int64_t> mode) {
  require_points({a, b}, p);
  require(mode.value_or(0) >= 0 && mode.value_or(0) <= 2, "unknown compute_mode");
  return by_rows(a, b, b.size(-2),
                 [&](const TakeRows& take) { return norm(differences(take(a), b), p); });
}

template <class Order>
Value cdist_backward(const Tensor& grad, const Tensor& a, const Tensor& b, const Order& p,
                     const Tensor& distances) {
  require_points({a, b}, p);
  const Dims pairs = differences(a, b).dims();
  const auto column_for_pairs = [&](const TakeRows& take, const Value& x) {
    const Value rows = take(reshape(x, drop(pairs, {std::ssize(pairs) - 1})));
    return unsqueeze(rows, rows.rank());
  };
  return by_rows(a, b, a.size(-1), [&](const TakeRows& take) {
    const Value x = differences(take(a), b);
    return sum(column_for_pairs(take, grad) * norm_slope(x, column_for_pairs(take, distances), p),
               {x.rank() - 2});
  });
}

// pdist lists the upper triangle of the n x n distances. After one element of padding, a whole row
// of them that is laid at this position has its part of the triangle in the right place.
Value row_position(const Value& row, int64_t n) { return row * (2 * n - 3 - row) / 2; }

template <class Order>
int64_t pair_count(const Tensor& points, const Order& p) {
  require_points({points}, p);
  const int64_t n = points.size(0);
  require(points.rank() == 2 && n <= INT32_MAX / std::max<int64_t>(n, 1), "too many points");
  return n * (n - 1) / 2;
}

template <class Order>
Value pdist(const Tensor& points, const Order& p) {
  const int64_t count = pair_count(points, p), n = points.size(0);
  if (count == 0 || points.numel() == 0) return zeros({count}, points.dtype());
  // From the last row, so that each row overwrites what the one after it spilled.
  const Values list =
      for_loop(n, {zeros({count + 1}, points.dtype())}, [&](const Value& i, const Values& now) {
        const Value row = n - 1 - i;
        return Values{dynamic_update_slice(now[0], norm(points - rows_at(points, row), p),
                                           {row_position(row, n)})};
      });
  return narrow(list[0], 0, 1, count);
}

template <class Order>
Value pdist_backward(const Tensor& grad, const Tensor& points, const Order& p,
                     const Tensor& distances) {
  const int64_t count = pair_count(points, p), n = points.size(0);
  if (count == 0 || points.numel() == 0) return zeros_like(points);
  const Value lists =
      pad_dim(stack({reshape(grad, {count}), reshape(distances, {count})}, 0), 0, 1, 1, 0);
  return for_loop(n, {zeros_like(points)}, [&](const Value& row, const Values& now) {
    const Value both = transposed(columns_at(lists, row_position(row, n), n));
    const Value slope = norm_slope(points - rows_at(points, row), narrow(both, 1, 1, 1), p);
    const Value pulls = select(row_index(points) > row, narrow(both, 1, 0, 1) * slope, 0);
    return Values{now[0] + select(row_index(points) == row, -sum(pulls, {0}), pulls)};
  })[0];
}

}  // namespace
}  // namespace systole::lowering::linalg

namespace systole::lowering {

std::vector<Alternatives> distance_lowerings() {
  using linalg::cdist, linalg::cdist_backward, linalg::pdist, linalg::pdist_backward;
  return {
      {{"_cdist_forward"}, {"cdist", cdist<double>}, {"cdist", cdist<Tensor>}},
      {{"_cdist_backward"}, {"cdist", cdist_backward<double>}, {"cdist", cdist_backward<Tensor>}},
      {{"_pdist_forward"}, {"pdist", pdist<double>}, {"pdist", pdist<Tensor>}},
      {{"_pdist_backward"}, {"pdist", pdist_backward<double>}, {"pdist", pdist_backward<Tensor>}},
  };
}

}  // namespace systole::lowering

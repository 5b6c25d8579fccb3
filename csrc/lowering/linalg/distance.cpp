// Distances between all pairs of rows.
#include "lowering/linalg/linalg.h"

namespace systole::lowering::linalg {
namespace {

void require_points(const Values& points, double p) {
  require_matrices(points);
  require(!is_complex(points[0].dtype()) && p >= 0, "expected real points, and p >= 0");
  require(points.front().size(-1) == points.back().size(-1), "the points differ in length");
}

// [..., n, k] and [..., m, k] give [..., n, m, k], which XLA fuses into the reduction after it.
Value differences(const Value& a, const Value& b) {
  return unsqueeze(a, a.rank() - 1) - unsqueeze(b, b.rank() - 2);
}

Value norm(const Value& x, double p) {
  const Dims last{x.rank() - 1};
  if (p == 0) return sum(minimum(ceil(abs(x)), 1), last);
  if (p == 1) return sum(abs(x), last);
  if (p == 2) return sqrt(sum(x * x, last));
  if (p == kInfinity) return reduce(abs(x), 0, last, maximum);
  return power(sum(power(abs(x), p), last), 1 / p);
}

// The gradient of `norm`, which is zero where it does not exist.
Value norm_slope(const Value& x, const Value& norm, double p) {
  if (p == 0) return zeros_like(x);
  if (p == 1) return sign(x);
  if (p == 2) return select(norm == 0, 0, x / norm);
  if (p == kInfinity) return select(abs(x) == norm, sign(x), 0);
  return select((norm == 0) | (x == 0), 0, sign(x) * power(abs(x) / norm, p - 1));
}

Value cdist(const Tensor& a, const Tensor& b, double p, std::optional<int64_t> mode) {
  require_points({a, b}, p);
  require(mode.value_or(0) >= 0 && mode.value_or(0) <= 2, "unknown compute_mode");
  return norm(differences(a, b), p);
}

Value cdist_backward(const Tensor& grad, const Tensor& a, const Tensor& b, double p,
                     const Tensor& distances) {
  require_points({a, b}, p);
  const Value x = differences(a, b);
  const Dims pairs = with(x.dims(), x.rank() - 1, 1);
  return sum(reshape(grad, pairs) * norm_slope(x, reshape(distances, pairs), p), {x.rank() - 2});
}

// pdist lists the upper triangle of the n x n distances. After one element of padding, a whole row
// of them that is laid at this position has its part of the triangle in the right place.
Value row_position(const Value& row, int64_t n) { return row * (2 * n - 3 - row) / 2; }

int64_t pair_count(const Tensor& points, double p) {
  require_points({points}, p);
  const int64_t n = points.size(0);
  require(points.rank() == 2 && n <= INT32_MAX / std::max<int64_t>(n, 1), "too many points");
  return n * (n - 1) / 2;
}

Value pdist(const Tensor& points, double p) {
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

Value pdist_backward(const Tensor& grad, const Tensor& points, double p, const Tensor& distances) {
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

const Lowerings lowerings{
    {"_cdist_forward", cdist},
    {"_cdist_backward", cdist_backward},
    {"_pdist_forward", pdist},
    {"_pdist_backward", pdist_backward},
};

}  // namespace
}  // namespace systole::lowering::linalg

// QR factorisation by Householder reflections, and least squares.
#include <algorithm>
#include <cctype>

#include "hlo/linalg.h"
#include "lowering/linalg/linalg.h"

namespace systole::lowering::linalg {
namespace {

// R lies on and above the diagonal of `packed`, and the vectors of the reflections below it.
struct Reflections {
  Value packed, tau;
};

Reflections reflect(const Value& a) {
  if (a.numel() == 0) return {a, zeros(batched(a, {std::min(a.size(-2), a.size(-1))}), a.dtype())};
  // XLA's norms overflow, and the scale of a column changes nothing but that column of R.
  const Value scale = scale_of(a, {a.rank() - 2});
  const Values parts = xla::qr(scaled(a, 1 / scale));
  return {select(row_index(a) <= column_index(a), scaled(parts[0], scale), parts[0]), parts[1]};
}

// Q x, or Q^H x. All the reflections together are Q = I - V T V^H, where the inverse of the
// triangular T has 1 / tau on its diagonal and V^H V above it.
Value apply(const Reflections& q, const Value& x, bool use_adjoint) {
  const Value v = triangle(top_left(q.packed, q.packed.size(-2), q.tau.size(-1)), false, true);
  const Value tau = as_column(use_adjoint ? conj(q.tau) : q.tau);
  return x - times(v, solve_triangular(tau * times(adjoint(v), v), tau * times(adjoint(v), x),
                                       !use_adjoint, true));
}

Value first_columns(const Reflections& q, int64_t count) {
  return apply(q, identity(batched(q.packed, {q.packed.size(-2), count}), q.packed.dtype()), false);
}

Reflections checked_reflections(const Tensor& packed, const Tensor& tau) {
  require_matrices({packed});
  require(tau.type() == Type{packed.dtype(), batched(packed, {tau.size(-1)})} &&
              tau.size(-1) <= std::min(packed.size(-2), packed.size(-1)),
          "tau does not fit");
  return {packed, tau};
}

Tensors geqrf(const Tensor& a) {
  require_matrices({a});
  const Reflections q = reflect(a);
  return {column_major(q.packed), q.tau};
}

Tensor householder_product(const Tensor& packed, const Tensor& tau) {
  require(packed.size(-2) >= packed.size(-1), "expected no more columns than rows");
  return column_major(first_columns(checked_reflections(packed, tau), packed.size(-1)));
}

Tensor ormqr(const Tensor& packed, const Tensor& tau, const Tensor& x, bool left, bool transpose) {
  require_matrices({packed, x});
  require(batch_of(x) == batch_of(packed) && x.size(left ? -2 : -1) == packed.size(-2) &&
              tau.size(-1) == std::min(packed.size(-2), packed.size(-1)),
          "sizes differ");
  const Reflections q = checked_reflections(packed, tau);
  return column_major(left ? apply(q, x, transpose) : adjoint(apply(q, adjoint(x), !transpose)));
}

Tensors qr_in_mode(const Tensor& a, const std::string& mode) {
  require_matrices({a});
  require(mode == "reduced" || mode == "complete" || mode == "r", "unknown mode");
  const auto [q, r] = qr(a, mode == "complete" ? a.size(-2) : std::min(a.size(-2), a.size(-1)));
  return {mode == "r" ? Tensor(omitted(a.dtype())) : column_major(q), column_major(r)};
}

Value solve_full_rank(const Value& a, const Value& b) {
  const bool tall = a.size(-2) >= a.size(-1);
  const auto [q, r] = qr(tall ? a : adjoint(a), std::min(a.size(-2), a.size(-1)));
  // LAPACK answers a matrix of zeros with zeros.
  const Value nonzero = amax(a != 0, {a.rank() - 2, a.rank() - 1});
  check_info(select(nonzero, first_true(diagonal(r) == 0), 0),
             "linalg.lstsq: The least squares solution could not be computed because the input "
             "matrix does not have full rank (error code: {}).");
  return select(per_matrix(nonzero),
                tall ? solve_triangular(r, times(adjoint(q), b), true)
                     : times(q, solve_triangular(adjoint(r), b, false)),
                0);
}

// The drivers that reveal the rank all use the SVD here. They differ in which results they omit.
Values lstsq(const Tensor& a, const Tensor& b, const Tensor& rcond,
             const std::optional<std::string>& asked) {
  require_matrices({a});
  const bool vector = is_vector_for(a, b);
  const Value right = vector ? as_column(b) : Value(b);
  require_matrices({a, right});
  require(right.rank() == a.rank() && right.size(-2) == a.size(-2), "cannot solve ", a.type(),
          " for ", b.type());
  std::string driver = asked.value_or("gelsy");
  for (char& letter : driver)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  require(driver == "gels" || driver == "gelsy" || driver == "gelsd" || driver == "gelss",
          "the driver must be gels, gelsy, gelsd or gelss");

  const DType part = real_type(a.dtype());
  const int64_t m = a.size(-2), n = a.size(-1), last = a.rank() - 2;
  Value x, residuals = omitted(part), rank = omitted(i64), singular_values = omitted(part);
  if (driver == "gels") {
    x = solve_full_rank(a, right);
  } else {
    const auto [u, s, v] = svd(a, false, true);
    const Value ratio = rcond.defined()
                            ? select(rcond.to(part) < 0, epsilon(part) / 2, rcond.to(part))
                            : scalar(part, epsilon(part) * static_cast<double>(std::max(m, n)));
    const Value dropped = s <= ratio * amax(s, {last}, true);
    x = times(v, scaled(times(adjoint(u), right), as_column(select(dropped, 0, 1 / s))));
    rank = sum((~dropped).to(i32), {last}).to(i64);
    if (driver != "gelsy") singular_values = s;
  }
  if (m > n && driver != "gelsy") residuals = sum(squared_magnitude(times(a, x) - right), {last});
  return {vector ? squeeze(x, last + 1) : x, residuals, rank, singular_values};
}

const Lowerings lowerings{
    {"geqrf", geqrf},
    {"linalg_householder_product", householder_product},
    {"ormqr", ormqr},
    {"linalg_qr", qr_in_mode},
    {"systole::lstsq(Tensor a, Tensor b, float? rcond, str? driver) -> (Tensor, Tensor, Tensor, "
     "Tensor)",
     lstsq},
};

}  // namespace

std::array<Value, 2> qr(const Value& a, int64_t columns) {
  const Reflections q = reflect(a);
  return {first_columns(q, columns), triangle(top_left(q.packed, columns, a.size(-1)), true)};
}

}  // namespace systole::lowering::linalg

// Hermitian eigenproblems and singular values, by Jacobi's method.
#include <algorithm>
#include <cmath>

#include "hlo/linalg.h"
#include "lowering/index/sort.h"
#include "lowering/linalg/linalg.h"

namespace systole::lowering::linalg {
namespace {

// Ten to twenty are usual.
constexpr int kMostSweeps = 60;

// A TPU's float64 is a pair of float32s.
double working_precision(DType dtype) {
  return facts().has_ieee_float64 ? epsilon(dtype) : std::max(epsilon(dtype), 0x1p-45);
}

// A matrix brought into range. One that is not finite becomes zeros, with a scale of NaN.
struct Normalized {
  Value matrix, scale;

  explicit Normalized(const Value& a) {
    const Dims both{a.rank() - 2, a.rank() - 1};
    const Value finite = amin(is_finite(a), both, true);
    scale = select(finite, scale_of(a, both), kNaN);
    matrix = select(finite, scaled(a, 1 / scale), 0);
  }
  Value values(const Value& x) const { return x * squeeze(scale, scale.rank() - 1); }
  Value vectors(const Value& x) const { return select(is_nan(scale), kNaN, x); }
};

void refuse_nan(const Value& a, const char* op) {
  raise_if(is_nan(a), ErrorKind::linalg,
           concat(op,
                  ": The algorithm failed to converge because the input matrix contained "
                  "non-finite values."));
}

// A step of Newton's method towards a unitary matrix, which removes the drift of many rotations.
Value reorthogonalized(const Value& v) {
  return v + times(v, identity(v.dims(), v.dtype()) - times(adjoint(v), v)) * 0.5;
}

Tensors eigh(const Tensor& self, const std::string& side, bool with_vectors) {
  require_square(self);
  const bool upper = side == "U" || side == "u";
  require(upper || side == "L" || side == "l", "UPLO must be L or U");
  const Value a = hermitian(self, upper);
  Value values = real(diagonal(a)), vectors = identity(a.dims(), a.dtype());
  if (a.numel() > 0 && a.size(-1) > 1) {
    refuse_nan(a, "linalg.eigh");
    const Normalized input(a);
    const Value basis = reorthogonalized(xla::eigh(input.matrix, working_precision(a.dtype()))[0]);
    // Rayleigh quotients are more accurate than the diagonal that the rotations left.
    const int64_t last = a.rank() - 2;
    const Values sorted =
        sort_with_indices(sum(real(conj(basis) * times(input.matrix, basis)), {last}), last);
    values = input.values(sorted[0]);
    vectors = input.vectors(transposed(permute_rows(transposed(basis), as_column(sorted[1]))));
  }
  return {values, with_vectors ? column_major(vectors) : Tensor(omitted(a.dtype()))};
}

// Rotates each row of `x` with the same row of `y` so that their first `length` elements become
// orthogonal. The third result tells whether any pair was far from that.
Values rotate_pairs(const Value& x, const Value& y, int64_t length) {
  const int64_t last = x.rank() - 1;
  const Value left = narrow(x, last, 0, length), right = narrow(y, last, 0, length);
  const Value xx = sum(squared_magnitude(left), {last}, true);
  const Value yy = sum(squared_magnitude(right), {last}, true);
  const Value xy = sum(conj(left) * right, {last}, true), overlap = abs(xy);
  const double precision = working_precision(x.dtype());
  // Rows of mere rounding error could go on shrinking for ever.
  const Value cosine =
      select(minimum(xx, yy) > std::pow(precision, 4), overlap / (sqrt(xx) * sqrt(yy)), 0);
  const Value active = cosine > precision / 4;
  const Value cotangent = (yy - xx) / (2 * overlap);
  const Value size = abs(cotangent);
  const Value steepness = size + select(size > 1e9, size, sqrt(1 + size * size));
  const Value tangent = select(active, select(cotangent < 0, -1 / steepness, 1 / steepness), 0);
  const Value secant = sqrt(1 + tangent * tangent), sine = tangent / secant;
  const Value turn = select(active, scaled(xy, sine / overlap), 0);
  // One less the cosine of the angle. The cosine itself would round to one, and the rows would
  // grow.
  const Value versine = sine * tangent / (1 + secant);
  return {x - (conj(turn) * y + scaled(x, versine)), y + (turn * x - scaled(y, versine)),
          any(cosine > precision * (2 + std::sqrt(static_cast<double>(length))))};
}

// Makes the first `length` elements of the rows orthogonal. The rows meet as in a round-robin
// tournament, all pairs at once, and each sweep brings them back to their places.
Value orthogonalize_rows(const Value& rows, int64_t length) {
  const int64_t dim = rows.rank() - 2, count = rows.size(dim), half = (count + 1) / 2;
  if (count == 1) return rows;
  const auto round = [&](const Value& /*index*/, const Values& now) {
    const Values next = rotate_pairs(now[0], now[1], length);
    const Value &x = next[0], &y = next[1], unsettled = now[2] | next[2];
    if (half == 1) return Values{x, y, unsettled};
    return Values{
        concatenate({narrow(x, dim, 0, 1), narrow(y, dim, 0, 1), narrow(x, dim, 1, half - 2)}, dim),
        concatenate({narrow(y, dim, 1, half - 1), narrow(x, dim, half - 1, 1)}, dim), unsettled};
  };
  const Value even = pad_dim(rows, 0, dim, 0, count % 2);
  const Values done = while_loop(
      {narrow(even, dim, 0, half), narrow(even, dim, half, half), scalar(pred, 1), scalar(i32, 0)},
      [](const Values& now) { return now[2] & (now[3] < kMostSweeps); },
      [&](const Values& now) {
        Values next = for_loop(2 * half - 1, {now[0], now[1], scalar(pred, 0)}, round);
        next.push_back(now[3] + 1);
        return next;
      });
  return narrow(concatenate({done[0], done[1]}, dim), dim, 0, count);
}

// One-sided Jacobi: rotations from the right make the columns of a V = U S orthogonal.
Svd svd_of_tall(const Value& a, bool full, bool vectors) {
  const int64_t m = a.size(-2), n = a.size(-1), dim = a.rank() - 2;
  // The R of a very tall matrix has the same S and V, and far less to rotate.
  const Value columns = transposed(m > 2 * n ? qr(a, n)[1] : a);
  const int64_t length = columns.size(-1);
  const Value rotated = orthogonalize_rows(
      vectors ? concatenate({columns, identity(batched(a, {n, n}), a.dtype())}, dim + 1) : columns,
      length);
  const Value orthogonal = narrow(rotated, dim + 1, 0, length);
  const Value scale = scale_of(orthogonal, {dim + 1});
  const Value norms = sqrt(sum(squared_magnitude(scaled(orthogonal, 1 / scale)), {dim + 1}));
  const Values sorted = sort_with_indices(norms * squeeze(scale, dim + 1), dim, true);
  if (!vectors) return {.s = sorted[0]};
  const Value ordered = permute_rows(rotated, as_column(sorted[1]));
  const Value v = reorthogonalized(transposed(narrow(ordered, dim + 1, length, n)));
  // Dividing by S would not do where it is zero. A QR factorisation also completes the basis.
  const auto [q, r] =
      qr(length == m ? transposed(narrow(ordered, dim + 1, 0, m)) : times(a, v), full ? m : n);
  const Value flipped = pad_dim(real(diagonal(r)) < 0, 0, dim, 0, q.size(-1) - n);
  return {select(as_row(flipped), -q, q), sorted[0], v};
}

Tensors checked_svd(const Tensor& a, bool full, bool vectors,
                    const std::optional<std::string>& driver) {
  require_matrices({a});
  require(!driver, "only cuSOLVER has drivers");
  const auto [u, s, v] = svd(a, full, vectors);
  if (!vectors) return {omitted(a.dtype()), s, omitted(a.dtype())};
  return {column_major(u), s, column_major(adjoint(v))};
}

const Lowerings lowerings{
    {"_linalg_eigh", eigh},
    {"_linalg_svd", checked_svd},
};

}  // namespace

Svd svd(const Value& a, bool full, bool vectors) {
  const int64_t m = a.size(-2), n = a.size(-1), least = std::min(m, n);
  if (a.numel() == 0) {
    return {identity(batched(a, {m, full ? m : least}), a.dtype()),
            zeros(batched(a, {least}), real_type(a.dtype())),
            identity(batched(a, {n, full ? n : least}), a.dtype())};
  }
  refuse_nan(a, "linalg.svd");
  const Normalized input(m >= n ? a : adjoint(a));
  auto [u, s, v] = svd_of_tall(input.matrix, full, vectors);
  if (!vectors) return {.s = input.values(s)};
  if (m < n) std::swap(u, v);
  return {input.vectors(u), input.values(s), input.vectors(v)};
}

}  // namespace systole::lowering::linalg

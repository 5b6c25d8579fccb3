// Orthogonal polynomials, whose degree is a tensor too.
#include "lowering/core/pointwise.h"

namespace systole::lowering {
namespace {

// A degree is truncated. PyTorch reads one that int64 cannot hold as negative, which gives zero.
Value degree_of(const Value& n) { return select(abs(n) < 0x1p63, trunc(n), -1); }

// Gives the polynomial of degree k + 1 from those of degrees k and k - 1.
using Recurrence = std::function<Value(const Value& k, const Value& last, const Value& before)>;

// Starts from 1 and `linear`. An element is finished once it has overflowed to NaN.
Value recur(const Value& degree, const Value& linear, const Recurrence& next) {
  const Value steps = minimum(degree, 0x1p30).to(i32);
  const auto unfinished = [&](const Values& state) {
    return (state[0] < steps) & ~is_nan(state[1]);
  };
  const Value value = while_loop(
      {scalar(i32, 1), linear, full_like(linear, 1)},
      [&](const Values& state) { return any(unfinished(state)); },
      [&](const Values& state) {
        const Value raised = next(state[0].to(linear.dtype()), state[1], state[2]);
        return Values{state[0] + 1, select(unfinished(state), raised, state[1]), state[1]};
      })[1];
  return select(degree < 0, 0, select(degree == 0, 1, value));
}

enum class Kind : uint8_t { t, u, v, w };

Value chebyshev(Kind kind, const Value& x, const Value& degree) {
  const Value angle = unary(Opcode::acos, x);
  Value linear, inside;
  switch (kind) {
    case Kind::t:
      linear = x;
      inside = cos(degree * angle);
      break;
    case Kind::u:
      linear = 2 * x;
      inside = sin((degree + 1) * angle) / sin(angle);
      break;
    case Kind::v:
      linear = 2 * x - 1;
      inside = cos((degree + 0.5) * angle) / cos(angle / 2);
      break;
    case Kind::w:
      linear = 2 * x + 1;
      inside = sin((degree + 0.5) * angle) / sin(angle / 2);
      break;
  }
  const Value at_end = select(degree % 2 == 0, 1, x) * (1 + degree * (linear * x - 1));
  const Value closed = (abs(x) <= 1) & (degree > 8);
  return select(closed, select(abs(x) == 1, at_end, inside),
                recur(select(closed, 0, degree), linear,
                      [&](const Value& /*k*/, const Value& last, const Value& before) {
                        return 2 * x * last - before;
                      }));
}

template <Kind kKind, bool kShifted>
Value chebyshev_of(const Value& x, const Value& n) {
  return chebyshev(kKind, kShifted ? 2 * x - 1 : x, degree_of(n));
}

// The physicists' for a scale of 2, and the probabilists' for 1.
template <int kScale>
Value hermite(const Value& x, const Value& n) {
  const Value degree = degree_of(n), too_high = degree > (x.dtype() == f64 ? 512 : 128);
  return select(too_high, kNaN,
                recur(select(too_high, 0, degree), kScale * x,
                      [&](const Value& k, const Value& last, const Value& before) {
                        return kScale * (x * last - k * before);
                      }));
}

Value laguerre(const Value& x, const Value& n) {
  const Value degree = degree_of(n);
  return recur(select(x == 0, minimum(degree, 0), degree), 1 - x,
               [&](const Value& k, const Value& last, const Value& before) {
                 return ((2 * k + (1 - x)) * last - k * before) / (k + 1);
               });
}

Value legendre(const Value& x, const Value& n) {
  const Value degree = degree_of(n);
  return recur(select((abs(x) == 1) & (degree > 0), degree % 2, degree), x,
               [&](const Value& k, const Value& last, const Value& before) {
                 return ((2 * k + 1) * x * last - k * before) / (k + 1);
               });
}

template <auto Formula>
constexpr auto kPolynomial = promoting_pair<Formula, Domain::wide>;

const PointwiseLowerings lowerings{
    {"special_chebyshev_polynomial_t", kPolynomial<chebyshev_of<Kind::t, false>>},
    {"special_chebyshev_polynomial_u", kPolynomial<chebyshev_of<Kind::u, false>>},
    {"special_chebyshev_polynomial_v", kPolynomial<chebyshev_of<Kind::v, false>>},
    {"special_chebyshev_polynomial_w", kPolynomial<chebyshev_of<Kind::w, false>>},
    {"special_shifted_chebyshev_polynomial_t", kPolynomial<chebyshev_of<Kind::t, true>>},
    {"special_shifted_chebyshev_polynomial_u", kPolynomial<chebyshev_of<Kind::u, true>>},
    {"special_shifted_chebyshev_polynomial_v", kPolynomial<chebyshev_of<Kind::v, true>>},
    {"special_shifted_chebyshev_polynomial_w", kPolynomial<chebyshev_of<Kind::w, true>>},
    {"special_hermite_polynomial_h", kPolynomial<hermite<2>>},
    {"special_hermite_polynomial_he", kPolynomial<hermite<1>>},
    {"special_laguerre_polynomial_l", kPolynomial<laguerre>},
    {"special_legendre_polynomial_p", kPolynomial<legendre>},
};

}  // namespace
}  // namespace systole::lowering

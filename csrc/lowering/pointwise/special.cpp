// The error function, the gamma function and their relatives.
#include "lowering/pointwise/special.h"

#include <cmath>
#include <numbers>

#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"
#include "lowering/pointwise/floats.h"

namespace systole::lowering {
namespace {

using std::numbers::inv_sqrtpi, std::numbers::pi, std::numbers::sqrt2;

// exp(x) - 1 - x
Value exp_remainder(const Value& x) {
  Value series = full_like(x, 1);
  for (int k = x.dtype() == f64 ? 15 : 8; k > 2; --k) series = 1 + series * (x / k);
  return select(abs(x) < 0.5, x * x / 2 * series, expm1(x) - x);
}

Value erfc(const Value& x) { return unary(Opcode::erfc, x); }

// XLA's is off by several units in the last place in the tails, which a step of Newton's mends.
Value erfinv(const Value& x) {
  const Value size = abs(x), y = unary(Opcode::erf_inv, size);
  const Value step = (erfc(y) - (1 - size)) * exp(y * y) / (2 * inv_sqrtpi);
  return copysign(select((size > 0.8) & (size < 1), y + step, y), x);
}

Value erfcx(const Value& x) {
  // Laplace's continued fraction, for where erfc would underflow.
  Value fraction = x;
  for (int k = x.dtype() == f64 ? 24 : 8; k > 0; --k) fraction = x + 0.5 * k / fraction;
  return select(x < 4, exp(x * x) * erfc(x), inv_sqrtpi / fraction);
}

Value log_ndtr(const Value& x) {
  const Value t = x / sqrt2;
  return select(x < -1, log(erfcx(-t) / 2) - t * t, log1p(-erfc(t) / 2));
}

Value ndtri(const Value& p) {
  // 2p - 1 loses a small p. There, Newton's method on log_ndtr refines the asymptotic solution.
  const Value tail = minimum(p, 1 - p), square = -2 * log(tail);
  const Value depth = for_loop(4, {sqrt((square - log(2 * pi * square)) / 2)},
                               [&](const Value& /*i*/, const Values& now) {
                                 const Value &t = now[0], scaled = erfcx(t);
                                 const Value miss = log(scaled / 2) - t * t + square / 2;
                                 return Values{t + miss * scaled / (2 * inv_sqrtpi)};
                               })[0];
  return sqrt2 * select((tail != 0) & (tail < 0.02), copysign(depth, p - 0.5), erfinv(2 * p - 1));
}

// Hurwitz's, by Euler and Maclaurin's formula, for q > 0.
Value positive_zeta(const Value& s, const Value& q) {
  constexpr int kTerms = 9;
  // B(2k) / (2k)!, for Bernoulli's numbers B.
  constexpr std::array kCorrections{
      1 / 12.,       -1 / 720.,           1 / 30240.,       -1 / 1209600.,
      1 / 47900160., -691 / 1307674368e3, 1 / 74724249600., -3617 / 1067062284288e4};
  const Value start = q + kTerms, first = power(start, -s);
  Value rest = start / (s - 1) + 0.5, rising = s / start;
  for (int k = 0; k < std::ssize(kCorrections); ++k) {
    rest = rest + kCorrections[k] * rising;
    rising = rising * (s + (2 * k + 1)) * (s + (2 * k + 2)) / (start * start);
  }
  return for_loop(kTerms, {select(first == 0, 0, first * rest)},
                  [&](const Value& i, const Values& total) {
                    return Values{total[0] + power(q + (kTerms - 1 - i).to(q.dtype()), -s)};
                  })[0];
}

Value zeta(const Value& s, const Value& q) {
  // The terms whose base is negative are the difference of two more sums.
  const Value part = q - floor(q);
  const Value sums = positive_zeta(s, stack({select(q < 0, part, q), ceil(q) - q, 1 - q}, 0));
  const auto nth = [&](int64_t i) { return squeeze(narrow(sums, 0, i, 1), 0); };
  const Value mirrored = select(s % 2 == 0, nth(1) - nth(2), nth(2) - nth(1));
  const Value total = select(q < 0, select(s == floor(s), nth(0) + mirrored, kNaN), nth(0));
  return select(s < 1, kNaN, select((s == 1) | ((q <= 0) & (q == floor(q))), kInfinity, total));
}

Value polygamma(int64_t n, const Tensor& self) {
  require(n >= 0, "the order must not be negative");
  const DType result = within(Domain::real, inexact(self.dtype()));
  const Value x = widen(self, result);
  if (n == 0) return digamma(x).to(result);
  const double s = static_cast<double>(n) + 1;
  return ((n % 2 == 1 ? 1 : -1) * std::tgamma(s) * zeta(scalar(x.dtype(), s), x)).to(result);
}

Value mvlgamma(const Tensor& self, int64_t p) {
  require(p >= 1 && p <= INT32_MAX && self.dtype() != pred, "p must be positive, of numbers");
  const DType result = within(Domain::real, inexact(self.dtype()));
  const Value x = unsqueeze(widen(self, result), self.rank());
  const auto order = static_cast<double>(p);
  return (sum(lgamma(x - 0.5 * iota({p}, 0, x.dtype())), {self.rank()}) +
          order * (order - 1) / 4 * std::log(pi))
      .to(result);
}

// The regularised incomplete gamma function. Integrating takes equally long for every `a`.
template <bool kUpper>
Value incomplete_gamma(const Value& a, const Value& x) {
  const GammaTail tail(a, x);
  const Value mass =
      a * exp(log_poisson(a, x)) * tail.integral([](const Value& v) { return full_like(v, 1); });
  const Value all_below = (a == 0) | is_inf(x), all_above = (x == 0) | is_inf(a);
  const Value share = select(all_below | all_above, (kUpper ? all_above : all_below).to(a.dtype()),
                             clamp(select(tail.upper == kUpper, mass, 1 - mass), 0, 1));
  const Value undefined = (a < 0) | (x < 0) | ((a == x) & all_below) | is_nan(a + x);
  return select(undefined, kNaN, share);
}

const PointwiseLowerings lowerings{
    {"erf", promoting<hlo::erf, Domain::real>},
    {"erfc", promoting<erfc, Domain::real>},
    {"erfinv", promoting<erfinv, Domain::real>},
    {"special_erfcx", promoting<erfcx, Domain::wide>},
    {"special_log_ndtr", promoting<log_ndtr, Domain::wide>},
    {"special_ndtri", promoting<ndtri, Domain::wide>},
    {"lgamma", promoting<lgamma, Domain::real>},
    {"digamma", promoting<digamma, Domain::real>},
    {"polygamma", polygamma},
    {"mvlgamma", ordered<contiguous, mvlgamma>},
    {"special_zeta", promoting_pair<zeta, Domain::wide>},
    {"igamma", floating_pair<incomplete_gamma<false>>},
    {"igammac", floating_pair<incomplete_gamma<true>>},
};

}  // namespace

Value lgamma(const Value& x) { return select((x == 1) | (x == 2), 0, unary(Opcode::lgamma, x)); }

Value digamma(const Value& x) {
  return select(x == 0, copysign(full_like(x, kInfinity), -x),
                select(x == kInfinity, x, unary(Opcode::digamma, x)));
}

Value log_poisson(const Value& count, const Value& rate) {
  const Value direct = select(count == 0, 0, count * log(rate)) - rate - lgamma(count + 1);
  // Stirling's series, with its leading terms cancelled against the rate's.
  const Value inverse = 1 / count, square = inverse * inverse, excess = rate - count;
  Value series = zeros_like(count);
  for (double term :
       {1 / 156., -691 / 360360., 1 / 1188., -1 / 1680., 1 / 1260., -1 / 360., 1 / 12.})
    series = series * square + term;
  const Value log_ratio = select(2 * rate < count, log(rate / count), log1p(excess / count));
  const Value deviance =
      select(log_ratio < 1, count * exp_remainder(log_ratio), excess - count * log_ratio);
  return select(count < 8, direct, -deviance - 0.5 * log(2 * pi * count) - series * inverse);
}

// The trapezoid rule after Ooura and Mori's substitution u = exp(t - exp(-t)).
Value integrate(const Type& type, const std::function<Value(const Value& u)>& integrand) {
  const DType dtype = real_type(type.dtype);
  const double step = dtype == f64 ? 0.0625 : 0.125, first = dtype == f64 ? -4.375 : -3.75;
  const auto count = static_cast<int64_t>((4.25 - first) / step);
  return for_loop(count, {zeros(type.dims, type.dtype)}, [&](const Value& i, const Values& total) {
    const Value t = first + step * i.to(dtype), u = exp(t - exp(-t));
    return Values{total[0] + (step * u * (1 + exp(-t))).to(type.dtype) * integrand(u)};
  })[0];
}

// Under 1, the density of log(t) is too flat on its upper side.
GammaTail::GammaTail(const Value& a, const Value& x) : a(a), x(x), upper(x > maximum(a, 1)) {}

Value GammaTail::integral(const std::function<Value(const Value& v)>& weight) const {
  const Value decay = abs(a - x) + sqrt(x);
  const Value reach = select(upper, 1 / decay, -1 / minimum(decay, a));
  return abs(reach) * integrate(reach.type(), [&](const Value& u) {
           const Value v = reach * u;
           // Each form avoids the cancellation that the other has.
           return weight(v) *
                  exp(select(v < -1, a * v - x * expm1(v), (a - x) * v - x * exp_remainder(v)));
         });
}

}  // namespace systole::lowering

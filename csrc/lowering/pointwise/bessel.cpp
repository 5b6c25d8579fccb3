// Bessel and Airy functions: power series near zero, and Hankel's integral or expansion beyond.
#include <cmath>
#include <numbers>

#include "lowering/core/pointwise.h"
#include "lowering/pointwise/floats.h"
#include "lowering/pointwise/special.h"

namespace systole::lowering {
namespace {

using std::numbers::egamma, std::numbers::pi;

// Up to here the alternating series are short and lose no digits.
constexpr double kNear = 2;
constexpr int kNearTerms = 13;

// The sum of q^k * weight(k) / (k! * (order + 1) * ... * (order + k)), over the first `terms`.
Value series(
    const Value& q, double order, int terms,
    const std::function<double(int)>& weight = [](int /*k*/) { return 1; }) {
  Value total = zeros_like(q);
  for (int k = terms; k > 0; --k) total = weight(k - 1) + total * (q / (k * (k + order)));
  return total;
}

// J for a `sign` of -1, and I for 1.
Value first_kind(const Value& x, int order, double sign, int terms = kNearTerms) {
  const Value total = series(sign / 4 * x * x, order, terms);
  return order == 0 ? total : x / 2 * total;
}

// pi / 2 * Y for a `sign` of -1; for 1, K of order 1 or -K of order 0.
Value second_kind(const Value& x, int order, double sign) {
  const auto harmonic = [](int n) {
    double total = 0;
    for (int k = 1; k <= n; ++k) total += 1.0 / k;
    return total;
  };
  const Value total = series(sign / 4 * x * x, order, kNearTerms, [&](int k) {
    return (harmonic(k) + harmonic(k + order)) / 2 - egamma;
  });
  const Value singular = log(x / 2) * first_kind(x, order, sign);
  return order == 0 ? singular - total
                    : sign / abs(x) + select(x == 0, 0, singular) - x / 2 * total;
}

// K(z) * exp(z) * sqrt(2z / pi), given 1 / z. It tends to 1.
Value envelope(const Value& inverse, double order) {
  return integrate(inverse.type(), [&](const Value& u) {
    const Value weight = exp(-u) * power(u, order - 0.5) / std::tgamma(order + 0.5);
    const Value base = 1 + (u / 2).to(inverse.dtype()) * inverse;
    return weight.to(base.dtype()) * (order == 0   ? 1 / sqrt(base)
                                      : order == 1 ? sqrt(base)
                                                   : power(base, order - 0.5));
  });
}

// (J + iY) * exp(i * shift). Turning by x and by the phase apart keeps a large x exact.
Value hankel(const Value& x, double order, double shift = 0) {
  const double phase = shift - (2 * order + 1) * pi / 4;
  const Value size = sqrt(2 / pi / x);
  return envelope(complex(0, 1 / x), order) * complex(cos(x), sin(x)) *
         complex(size * std::cos(phase), size * std::sin(phase));
}

template <int kOrder>
Value bessel_j(const Value& x) {
  const Value far = real(hankel(abs(x), kOrder));
  return select(abs(x) <= kNear, first_kind(x, kOrder, -1), kOrder == 0 ? far : sign(x) * far);
}

template <int kOrder>
Value bessel_y(const Value& x) {
  return select(x <= kNear, 2 / pi * second_kind(x, kOrder, -1), imag(hankel(x, kOrder)));
}

// Scaled, it is multiplied by exp(-|x|).
template <int kOrder, bool kScaled>
Value bessel_i(const Value& x) {
  // The expansion's least term is about exp(-2|x|).
  const int limit = x.dtype() == f64 ? 18 : 9;
  const Value size = abs(x), inverse = 1 / size, near = first_kind(x, kOrder, 1, 2 * limit);
  Value far = full_like(x, 1);
  for (int k = 2 * limit - 6; k > 0; --k)
    far = 1 + far * (inverse * (((2 * k - 1) * (2 * k - 1) - 4 * kOrder) / (8.0 * k)));
  far = (kOrder == 0 ? far : copysign(far, x)) * sqrt(inverse / (2 * pi));
  return select(size <= limit, kScaled ? near * exp(-size) : near, kScaled ? far : far * exp(size));
}

// Scaled, it is multiplied by exp(x).
template <int kOrder, bool kScaled>
Value bessel_k(const Value& x) {
  const Value near = (2 * kOrder - 1) * second_kind(x, kOrder, 1);
  const Value far = sqrt(pi / 2 / x) * envelope(1 / x, kOrder);
  return select(x <= kNear, kScaled ? near * exp(x) : near, kScaled ? far : far * exp(-x));
}

Value spherical_j0(const Value& x) { return select(x == 0, 1, select(is_inf(x), 0, sin(x) / x)); }

Value airy_ai(const Value& x) {
  constexpr double kThird = 1 / 3.;
  const Value cube = x * x * x / 9, root = sqrt(abs(x)), z = 2 * kThird * abs(x) * root;
  const Value near = series(cube, -kThird, kNearTerms) / (std::cbrt(9) * std::tgamma(2 * kThird)) -
                     x * series(cube, kThird, kNearTerms) / (std::cbrt(3) * std::tgamma(kThird));
  const Value decaying = exp(-z) * envelope(1 / z, kThird) / (2 * sqrt(pi * root));
  const Value waving = root / std::numbers::sqrt3 * real(hankel(z, kThird, pi / 6));
  return select(is_inf(x), kNaN, select(abs(x) <= kNear, near, select(x > 0, decaying, waving)));
}

Value kaiser_window(int64_t length, bool periodic, const Value& beta, DType dtype) {
  if (length <= 1) return full({length}, dtype, 1);
  const Value place = iota({length}, 0, beta.dtype());
  const int64_t span = periodic ? length : length - 1;
  const Value height = abs(beta) * (2 * sqrt(place * (span - place)) / span);
  return (bessel_i<0, true>(height) / bessel_i<0, true>(beta) * exp(height - abs(beta))).to(dtype);
}

DType window_dtype(std::optional<DType> asked) {
  return within(Domain::real, asked.value_or(destination_dtype(default_dtype())));
}

Value default_kaiser_window(int64_t length, bool periodic, std::optional<DType> asked) {
  const DType dtype = window_dtype(asked);
  return kaiser_window(length, periodic, scalar(opmath(dtype), 12), dtype);
}

const PointwiseLowerings lowerings{
    {"i0", promoting<bessel_i<0, false>, Domain::real>},
    {"special_i0e", promoting<bessel_i<0, true>, Domain::real>},
    {"special_i1", promoting<bessel_i<1, false>, Domain::real>},
    {"special_i1e", promoting<bessel_i<1, true>, Domain::real>},
    {"special_modified_bessel_i0", promoting<bessel_i<0, false>, Domain::wide>},
    {"special_modified_bessel_i1", promoting<bessel_i<1, false>, Domain::wide>},
    {"special_modified_bessel_k0", promoting<bessel_k<0, false>, Domain::wide>},
    {"special_modified_bessel_k1", promoting<bessel_k<1, false>, Domain::wide>},
    {"special_scaled_modified_bessel_k0", promoting<bessel_k<0, true>, Domain::wide>},
    {"special_scaled_modified_bessel_k1", promoting<bessel_k<1, true>, Domain::wide>},
    {"special_bessel_j0", promoting<bessel_j<0>, Domain::wide>},
    {"special_bessel_j1", promoting<bessel_j<1>, Domain::wide>},
    {"special_bessel_y0", promoting<bessel_y<0>, Domain::wide>},
    {"special_bessel_y1", promoting<bessel_y<1>, Domain::wide>},
    {"special_spherical_bessel_j0", promoting<spherical_j0, Domain::wide>},
    {"special_airy_ai", promoting<airy_ai, Domain::wide>},
};

// PyTorch composes its other windows from ops, but this one calls a device's kernel directly.
const Lowerings windows{
    {"kaiser_window",
     [](int64_t length, std::optional<DType> asked) {
       return default_kaiser_window(length, true, asked);
     }},
    {"kaiser_window.periodic", default_kaiser_window},
    {"kaiser_window.beta",
     [](int64_t length, bool periodic, const Tensor& beta, std::optional<DType> asked) {
       const DType dtype = window_dtype(asked);
       return kaiser_window(length, periodic, beta.to(opmath(dtype)), dtype);
     }},
};

}  // namespace
}  // namespace systole::lowering

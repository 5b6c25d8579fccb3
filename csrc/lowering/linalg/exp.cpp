// The matrix exponential, by scaling and squaring.
#include <cmath>
#include <numbers>

#include "lowering/linalg/linalg.h"

namespace systole::lowering::linalg {
namespace {

constexpr int kTerms = 20, kStride = 4;

// Paterson and Stockmeyer's scheme: Horner's rule in the fourth power, with cubics as coefficients.
Value taylor_series(const Value& a) {
  Values powers{identity(a.dims(), a.dtype()), a};
  while (powers.size() <= kStride) powers.push_back(times(powers.back(), a));
  Value total;
  for (int first = kTerms - kStride; first >= 0; first -= kStride) {
    total = total.defined() ? times(total, powers[kStride]) : zeros_like(a);
    for (int i = kStride - 1; i >= 0; --i)
      total = total + powers[i] * (1 / std::tgamma(first + i + 1));
  }
  return total;
}

Value matrix_exp(const Tensor& self) {
  const Value a = widen(self);
  require_square(a);
  require(!is_float8(self.dtype()), "not implemented for ", self.dtype());
  if (a.numel() == 0 || a.size(-1) == 1) return exp(a).to(self.dtype());
  // Up to this norm, the terms that the series omits are below the rounding error.
  const double reach = real_type(a.dtype()) == f64 ? 1.2 : 3.2;
  const Value norm = amax(sum(abs(a), {a.rank() - 2}, true), {a.rank() - 1}, true);
  const Value squarings =
      select(is_finite(norm), maximum(ceil(log(norm / reach) * std::numbers::log2e), 0), 0);
  const Values done = while_loop(
      {taylor_series(scaled(a, power(2, -squarings))), squarings.to(i32)},
      [](const Values& now) { return any(now[1] > 0); },
      [](const Values& now) {
        return Values{select(now[1] > 0, times(now[0], now[0]), now[0]), now[1] - 1};
      });
  return select(is_finite(norm), done[0], kNaN).to(self.dtype());
}

const Lowerings lowerings{{"linalg_matrix_exp", matrix_exp}};

}  // namespace
}  // namespace systole::lowering::linalg

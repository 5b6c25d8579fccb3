// The distributions that are sampled in a loop, and the gradients of their samples.
#include <cmath>

#include "lowering/core/pointwise.h"
#include "lowering/pointwise/floats.h"
#include "lowering/pointwise/special.h"
#include "lowering/random/random.h"

namespace systole::lowering {
namespace {

struct Proposal {
  Value sample, accepted;
};

// The first accepted proposal for each `wanted` element, and `otherwise` for the others.
Value rejection_sample(const RandomKey& key, const Value& wanted, const Value& otherwise,
                       const std::function<Proposal(const RandomKey&)>& propose) {
  // Over half of all proposals are accepted, so only a parameter that overflows gets this far.
  constexpr int kMostRounds = 100;
  return while_loop(
      {otherwise, wanted, scalar(i32, 0)},
      [](const Values& state) { return any(state[1]) & (state[2] < kMostRounds); },
      [&](const Values& state) {
        const auto [sample, accepted] = propose(key.fork(state[2]));
        return Values{select(state[1] & accepted, sample, state[0]), state[1] & ~accepted,
                      state[2] + 1};
      })[0];
}

Value uniform_like(const RandomKey& key, const Value& like) {
  return key.open_uniform(like.dims(), like.dtype());
}

// A gamma sample is `base * exp(log_factor)`. For a small shape, the product can underflow.
struct GammaSample {
  Value base, log_factor;
};

// By Marsaglia and Tsang (2000).
GammaSample sample_gamma(const Value& shape) {
  const RandomKey key = RandomKey::of_call();
  const Value small = shape < 1, d = select(small, shape + 1, shape) - 1 / 3.;
  const Value base =
      rejection_sample(key.fork(0), is_finite(d) & (d > 0), d, [&](const RandomKey& round) {
        const Value x = round.normal(d.dims(), d.dtype()), y = x * rsqrt(9 * d);
        const Value growth = y * (3 + y * (3 + y));
        const Value bound = 0.5 * x * x + d * (3 * log1p(y) - growth);
        return Proposal{d * (1 + y) * (1 + y) * (1 + y),
                        log(uniform_like(round.fork(1), d)) < bound};
      });
  return {base, select(small, log(uniform_like(key, d)) / shape, 0)};
}

// Results stay above zero, so that their logarithms are finite.
Value standard_gamma(const Tensor& shape) {
  const DType dtype = within(Domain::real, shape.dtype());
  const auto [base, log_factor] = sample_gamma(widen(shape));
  return maximum(base * exp(log_factor), smallest_normal(dtype)).to(dtype);
}

Value dirichlet(const Tensor& concentration) {
  const DType dtype = within(Domain::real, concentration.dtype());
  const auto [base, log_factor] = sample_gamma(at_least_1d(widen(concentration)));
  const Dims last{base.rank() - 1};
  const Value least = maximum(log_factor, -largest_finite(base.dtype()));
  const Value shares = base * exp(least - amax(least, last, true));
  const double under_one = 1 - std::ldexp(1.0, -significand_bits(dtype));
  return reshape(clamp(shares / sum(shares, last, true), smallest_normal(dtype), under_one),
                 concentration.dims())
      .to(dtype);
}

// How a sample moves with the shape while its quantile stays: -(dF / d shape) / density.
Value gamma_slope(const Value& shape, const Value& x) {
  const GammaTail tail(shape, x);
  const Value score = log(x) - digamma(shape);
  const Value moment = tail.integral([&](const Value& v) { return score + v; });
  return select(x == 0, 0, select(tail.upper, x, -x) * moment);
}

// The same for a beta sample, over 1 - x. The integral is over the logit, away from its mode.
Value dirichlet_slope(const Tensor& sample, const Tensor& concentration, const Tensor& sum) {
  const DType dtype = within(Domain::real, common_float({sample, concentration, sum}));
  const Value x = widen(sample), a = widen(concentration), total = widen(sum);
  const Value pull = total * x - a, upper = pull > 0;
  const Value decay = minimum(abs(pull) + sqrt(total * x * (1 - x)), select(upper, total - a, a));
  const Value score = log(x) - digamma(a) + digamma(total), rest = select(upper, 1 - x, x);
  const Value moment = integrate(decay.type(), [&](const Value& u) {
    // Of t and 1 - t, one grows by exp(gain), and the other shrinks by exp(gain - distance).
    const Value distance = u / decay, lost = rest * expm1(-distance);
    const Value gain =
        -select(lost > -0.5, log1p(lost), log(select(upper, x, 1 - x) + rest * exp(-distance)));
    return (score + select(upper, gain, gain - distance)) *
           exp(total * gain - select(upper, total - a, a) * distance);
  });
  return select(x == 0, 0, select(upper, x, -x) * moment / decay).to(dtype);
}

// Counts with a mean under this are found by inversion, and the others by rejection.
constexpr double kSmallMean = 10;

// Walks up the probabilities from that of zero. `ratio(k)` is P(k) / P(k - 1).
Value invert_count(const RandomKey& key, const Value& of_zero,
                   const std::function<Value(const Value& k)>& ratio) {
  // Rounding can leave a little of the draw over after the last term that matters.
  const double negligible = std::ldexp(1.0, -significand_bits(of_zero.dtype()) - 2);
  const auto goes_on = [&](const Value& rest, const Value& next) {
    return (rest > 0) & (next > negligible);
  };
  const Value one = full_like(of_zero, 1);
  // The state: the count, the draw less the probabilities so far, and the next probability.
  return while_loop(
      {zeros_like(one), uniform_like(key, one) - of_zero, of_zero * ratio(one)},
      [&](const Values& state) { return any(goes_on(state[1], state[2])); },
      [&](const Values& state) {
        const Value on = goes_on(state[1], state[2]), count = state[0] + on.to(one.dtype());
        return Values{count, state[1] - state[2], select(on, state[2] * ratio(count + 1), 0)};
      })[0];
}

// Hörmann's transformed rejection (1993), whose hat has the parameters `a` and `b`.
Value reject_count(const RandomKey& key, const Value& wanted, const Value& otherwise,
                   const Value& centre, const Value& a, const Value& b, const Value& log_height,
                   const std::function<Value(const Value& k)>& log_probability) {
  return rejection_sample(key, wanted, otherwise, [&](const RandomKey& round) {
    const Value u = uniform_like(round, a) - 0.5, edge = 0.5 - abs(u);
    // Adding the whole part last keeps the fraction when the centre is large.
    const Value k = floor(centre) + floor((2 * a / edge + b) * u + (centre - floor(centre)));
    const Value level = log(uniform_like(round.fork(1), a) / (a / (edge * edge) + b)) + log_height;
    return Proposal{k, (k >= 0) & (level <= log_probability(k))};
  });
}

Value poisson(const Tensor& self) {
  const DType dtype = within(Domain::real, self.dtype());
  const Value rate = widen(self), small = rate < kSmallMean;
  raise_if(~(rate >= 0), ErrorKind::runtime,
           "invalid Poisson rate, expected rate to be non-negative");
  const RandomKey key = RandomKey::of_call();
  const Value low_rate = select(small, maximum(rate, 0), 0), b = 0.931 + 2.53 * sqrt(rate);
  const Value few = invert_count(key, exp(-low_rate), [&](const Value& k) { return low_rate / k; });
  return reject_count(key.fork(0), ~small & is_finite(rate), select(small, few, rate), rate + 0.43,
                      0.02483 * b - 0.059, b, log(1.1239 + 1.1328 / (b - 3.4)),
                      [&](const Value& k) { return log_poisson(k, rate); })
      .to(dtype);
}

Value binomial(const Value& n, const Value& chance) {
  // Counts whichever outcome is the rarer.
  const Value p = maximum(minimum(chance, 1 - chance), 0), mean = n * p;
  const Value small = mean < kSmallMean, low_n = select(small & (n > 0), n, 0);
  const RandomKey key = RandomKey::of_call();
  const Value few = invert_count(key, exp(low_n * log1p(-p)),
                                 [&](const Value& k) { return (low_n - k + 1) / k * p / (1 - p); });
  const auto log_weight = [&](const Value& k) {
    return select(k <= n, log_poisson(k, mean) + log_poisson(n - k, n - mean), -kInfinity);
  };
  const Value spread = sqrt(mean * (1 - p)), b = 1.15 + 2.53 * spread;
  const Value rarer =
      reject_count(key.fork(0), ~small & is_finite(mean), select(small, few, mean), mean + 0.5,
                   0.0248 * b + 0.01 * p - 0.0873, b,
                   log((2.83 + 5.1 / b) * spread) + log_weight(floor(mean + p)), log_weight);
  return select(n <= 0, 0, select(chance > 0.5, n - rarer, rarer));
}

const PointwiseLowerings lowerings{
    {"_standard_gamma", standard_gamma},
    {"_standard_gamma_grad", floating_pair<gamma_slope>},
    {"_sample_dirichlet", dirichlet},
    {"_dirichlet_grad", dirichlet_slope},
    {"poisson", poisson},
    {"binomial",
     [](const Tensor& count, const Tensor& chance) {
       common_float({count, chance});
       return floating_pair<binomial>(count, chance);
     }},
};

}  // namespace
}  // namespace systole::lowering

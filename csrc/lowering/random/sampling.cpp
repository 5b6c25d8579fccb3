// The common random distributions, dropout and sampling.
#include <cmath>
#include <numbers>

#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"
#include "lowering/index/sort.h"
#include "lowering/pointwise/floats.h"
#include "lowering/random/random.h"

namespace systole::lowering {
namespace {

// `draw` once for a real tensor, and once for each part of a complex one.
Value draw_parts(const Tensor& self, const std::function<Value(const RandomKey&, DType)>& draw) {
  const DType dtype = common_float({self}, true);
  const RandomKey key = RandomKey::of_call();
  return is_complex(dtype)
             ? complex(draw(key, real_type(dtype)), draw(key.fork(1), real_type(dtype)))
             : draw(key, dtype);
}

Value uniform(const Tensor& self, const Coefficient& low, const Coefficient& high) {
  const DType part = real_type(common_float({self}, true));
  guard(
      {low, high},
      [most = largest_finite(part)](auto ends) {
        return ends[0] <= ends[1] && ends[1] - ends[0] <= most;
      },
      concat("uniform_ expects to return a [from, to) range, with from <= to and a width that ",
             part, " can hold"));
  return draw_parts(self, [&](const RandomKey& key, DType dtype) {
    const auto [from, to] = convert(opmath(dtype), low, high);
    const Value x = (from + key.uniform(self.dims(), opmath(dtype)) * (to - from)).to(dtype);
    // Rounding can reach the open end.
    return select(x == high.checked_to(dtype), low.checked_to(dtype), x);
  });
}

// Normal with a mean of zero, in the opmath of `dtype`.
Value noise(const Dims& dims, DType dtype, const Tensor& deviation) {
  const DType part = real_type(opmath(within(Domain::complex, dtype)));
  require(!is_complex(deviation.dtype()), "the deviation must be real");
  const Value scale = deviation.to(part);
  if (deviation.on_host) {
    guard_not_negative(deviation, "normal expects std >= 0.0");
  } else {
    raise_if(~(scale >= 0), ErrorKind::runtime, "normal expects all elements of std >= 0.0");
  }
  const RandomKey key = RandomKey::of_call();
  if (!is_complex(dtype)) return scale * key.normal(dims, part);
  const Value share = scale / std::numbers::sqrt2;
  return complex(share * key.normal(dims, part), share * key.fork(1).normal(dims, part));
}

Value normal(const Tensor& self, const Coefficient& mean, const Coefficient& deviation) {
  const Value x = noise(self.dims(), self.dtype(), deviation),
              centre = mean.to(real_type(x.dtype()));
  // PyTorch fills the two parts of a complex number alike.
  return (x + (is_complex(x.dtype()) ? complex(centre, centre) : centre)).to(self.dtype());
}

Value normal_around(const Tensor& mean, const Tensor& deviation) {
  const DType dtype = destination_dtype((mean.is_number ? deviation : mean).dtype());
  require(can_cast(mean.dtype(), dtype), "the mean does not suit ", dtype);
  const Value x = noise(broadcast_dims(mean.dims(), deviation.dims()), dtype, deviation);
  return (mean.to(x.dtype()) + x).to(dtype);
}

Value log_normal(const Tensor& self, const Coefficient& mean, const Coefficient& deviation) {
  guard_positive(deviation, "log_normal_ expects std > 0.0");
  const Value x = noise(self.dims(), within(Domain::real, self.dtype()), deviation);
  return exp(mean.to(x.dtype()) + x).to(self.dtype());
}

Value cauchy(const Tensor& self, const Coefficient& median, const Coefficient& sigma) {
  guard_positive(sigma, "cauchy_ expects sigma > 0.0");
  const DType dtype = opmath(within(Domain::real, self.dtype()));
  const Value angle =
      std::numbers::pi * (RandomKey::of_call().open_uniform(self.dims(), dtype) - 0.5);
  return (median.to(dtype) + sigma.to(dtype) * unary(Opcode::tan, angle)).to(self.dtype());
}

Value geometric(const Tensor& self, const Tensor& p) {
  guard(
      {p}, [](auto numbers) { return numbers[0] > 0 && numbers[0] < 1; },
      "geometric_ expects p to be in (0, 1)");
  const DType dtype = is_integer(self.dtype()) ? f32 : opmath(within(Domain::real, self.dtype()));
  const Value log_miss = on_host({p}, dtype, [](auto numbers) { return std::log1p(-numbers[0]); });
  return ceil(log(RandomKey::of_call().open_uniform(self.dims(), dtype)) / log_miss)
      .to(self.dtype());
}

Value exponential(const Tensor& self, const Coefficient& rate) {
  guard_positive(rate, "exponential_ expects lambda > 0.0");
  const DType dtype = opmath(common_float({self}));
  return (-log(RandomKey::of_call().open_uniform(self.dims(), dtype)) / rate.to(dtype))
      .to(self.dtype());
}

Value checked_probability(const Tensor& p) {
  const Value chance = p.to(p.on_host ? f32 : opmath(common_float({p})));
  const std::string message = "a probability must be between 0 and 1";
  if (p.on_host) {
    guard({p}, [](auto numbers) { return numbers[0] >= 0 && numbers[0] <= 1; }, message);
  } else {
    raise_if(~((chance >= 0) & (chance <= 1)), ErrorKind::runtime, message);
  }
  return chance;
}

// True with probability `p`.
Value toss(const Dims& dims, const Tensor& p) {
  const Value chance = checked_probability(p);
  return RandomKey::of_call().uniform(dims, chance.dtype()) < broadcast_to(chance, dims);
}

Value bernoulli(const Tensor& self, const Tensor& p) {
  require(!is_complex(self.dtype()), "not implemented for ", self.dtype());
  return toss(self.dims(), p).to(self.dtype());
}

Values dropout(const Tensor& input, const Tensor& p, std::optional<bool> train) {
  if (!train.value_or(true)) return {input, full(input.dims(), pred, 1)};
  const DType dtype = common_float({input}, true);
  const Value kept = ~RandomKey::of_call().dropped(input.dims(), checked_probability(p));
  const Value scale = on_host(
      {p}, opmath(dtype), [](auto numbers) { return numbers[0] == 1 ? 0 : 1 / (1 - numbers[0]); });
  return {(widen(input) * kept.to(opmath(dtype)) * scale).to(dtype), kept};
}

Value dropout_backward(const Tensor& grad, const Tensor& mask, const Tensor& scale) {
  const DType result = inexact(grad.dtype()), wide = opmath(result);
  return (grad.to(wide) * mask.to(wide) * scale.to(wide)).to(result);
}

// The highest whole number up to which the dtype holds them all.
int64_t highest_exact(DType dtype) {
  require(!is_complex(dtype) && !is_float8(dtype), "not implemented for ", dtype);
  if (is_float(dtype)) return int64_t{1} << significand_bits(dtype);
  return dtype == pred
             ? 1
             : INT64_MAX >> std::max(64 - 8 * item_size(dtype) - (is_unsigned(dtype) ? 1 : 0), 0);
}

// From `low` to `last`, both included.
Value integers(const Tensor& self, const Value& low, const Value& last) {
  const auto [upper, lower] = RandomKey::of_call().bits(self.dims());
  const Value a = upper.to(u64), b = lower.to(u64), count = (last - low + 1).to(u64);
  // The upper half of bits * count. A TPU would take a 64-bit remainder by long division.
  const Value c = count >> 32, d = count & UINT32_MAX, middle = a * d + (b * d >> 32);
  const Value scaled = a * c + (middle >> 32) + (((middle & UINT32_MAX) + b * c) >> 32);
  const Value drawn = (select(count == 0, a << 32 | b, scaled).to(i64) + low).to(self.dtype());
  if (!is_float(self.dtype()) || self.dtype() == f64) return drawn;
  // Rounding to a float must not leave the range.
  const Value rounded = drawn.to(i64);
  return select(rounded > last, next_after(drawn, lowest(self.dtype())),
                select(rounded < low, next_after(drawn, highest(self.dtype())), drawn));
}

Value integers_between(const Tensor& self, const Tensor& low, const Tensor& high) {
  const DType dtype = self.dtype();
  const auto most = static_cast<double>(highest_exact(dtype));
  const double top = dtype == f16 ? 65504 : is_float(dtype) ? kInfinity : most;
  const double bottom = is_unsigned(dtype) || dtype == pred ? 0 : -top - 1;
  Tensors ends;
  for (const Tensor& end : {low, high}) {
    if (end.defined()) ends.push_back(end);
  }
  guard(
      ends,
      [=, has_low = low.defined(), has_high = high.defined()](auto numbers) {
        const double from = has_low ? numbers[0] : 0, last = has_high ? numbers.back() - 1 : most;
        return (!has_high || from < numbers.back()) && from <= last && from >= bottom &&
               last <= top;
      },
      "random_ expects 'from' to be less than 'to', and neither out of bounds for the dtype");
  return integers(self, low.defined() ? low.to(i64) : scalar(i64, 0),
                  high.defined() ? high.to(i64) - 1 : scalar(i64, highest_exact(dtype)));
}

Value randperm(int64_t n) {
  const DType dtype = destination_dtype(i64);
  require(n >= 0 && n <= INT32_MAX && n - 1 <= highest_exact(dtype), "n is out of range");
  // With 64 bits a key, ties are too rare to bias the order.
  const auto [upper, lower] = RandomKey::of_call().bits({n});
  return sort({upper.to(u64) << 32 | lower.to(u64), iota({n}, 0)}, 0)[1].to(dtype);
}

Value multinomial(const Tensor& self, int64_t count, bool replacement) {
  common_float({self});
  require((self.rank() == 1 || self.rank() == 2) && count > 0 && self.size(-1) > 0 &&
              self.size(-1) <= 1 << 24 && (replacement || count <= self.size(-1)),
          "cannot draw that many samples");
  const int64_t last = self.rank() - 1;
  const Value weights = widen(self);
  raise_if(any(~is_finite(weights) | (weights < 0)), ErrorKind::runtime,
           "probability tensor contains either `inf`, `nan` or element < 0");
  raise_if(amax(weights, {last}) == 0, ErrorKind::runtime,
           "invalid multinomial distribution (sum of probabilities <= 0)");
  const RandomKey key = RandomKey::of_call();
  if (!replacement && count > 1) {
    // A race of exponential clocks finishes in the order of draws without replacement.
    const Value speed = weights / -log(key.open_uniform(weights.dims(), weights.dtype()));
    return narrow(sort_with_indices(speed, last, true)[1], last, 0, count).to(i64);
  }
  // The first category whose running total passes the draw. The scan is a tree, whose rounding
  // could give a category of weight zero a sliver, so those are ruled out.
  const Value totals = select(weights > 0, scan(weights, 0, last, std::plus<>()), 0);
  const Value draws =
      key.uniform(with(weights.dims(), last, count), weights.dtype()) * amax(totals, {last}, true);
  const Value fallback = amax(select(weights > 0, iota(weights.dims(), last), 0), {last}, true);
  if (count > facts().longest_linear_search) {
    const Value rising = scan(totals, 0, last, maximum);
    return minimum(search_sorted(rising, draws, std::greater<>()), fallback).to(i64);
  }
  const Value passed = unsqueeze(totals, last) > unsqueeze(draws, last + 1);
  return minimum(amin(select(passed, iota(passed.dims(), last + 1), highest(i32)), {last + 1}),
                 fallback)
      .to(i64);
}

const Lowerings lowerings{
    {"uniform_", uniform},
    {"normal_", normal},
    {"log_normal_", log_normal},
    {"cauchy_", cauchy},
    {"geometric_", geometric},
    {"normal.Tensor_float", normal_around},
    {"normal.float_Tensor", normal_around},
    {"normal.Tensor_Tensor", normal_around},
    {"exponential_", exponential},
    {"bernoulli_.float", bernoulli},
    {"bernoulli_.Tensor", bernoulli},
    {"bernoulli.out",
     [](const Tensor& self) {
       return toss(self.dims(), self).to(destination_dtype(self.dtype()));
     }},
    {"random_",
     [](const Tensor& self) {
       return integers(self, scalar(i64, 0), scalar(i64, highest_exact(self.dtype())));
     }},
    {"random_.to",
     [](const Tensor& self, const Tensor& high) { return integers_between(self, {}, high); }},
    {"random_.from", integers_between},
    {"randperm.generator_out", randperm},
    {"multinomial", multinomial},
};

const PointwiseLowerings pointwise{
    {"native_dropout", ordered<as_unary, dropout>},
    {"native_dropout_backward", dropout_backward},
};

}  // namespace
}  // namespace systole::lowering

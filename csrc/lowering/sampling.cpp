// The common random distributions, dropout and sampling.
#include <cmath>
#include <numbers>

#include "lowering/lowering.h"
#include "lowering/random.h"
#include "lowering/sort.h"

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
  guard(
      {low, high}, [](auto ends) { return ends[0] <= ends[1] && std::isfinite(ends[1] - ends[0]); },
      "uniform_ expects to return a [from, to) range, with finite from <= to");
  return draw_parts(self, [&](const RandomKey& key, DType dtype) {
    const auto [from, to] = convert(opmath(dtype), low, high);
    const Value x = (from + key.uniform(self.dims(), opmath(dtype)) * (to - from)).to(dtype);
    // Rounding can reach the open end.
    return select(x == high.checked_to(dtype), low.checked_to(dtype), x);
  });
}

Value normal(const Tensor& self, const Coefficient& mean, const Coefficient& deviation) {
  guard({deviation}, [](auto numbers) { return numbers[0] >= 0; }, "normal expects std >= 0.0");
  return draw_parts(self, [&](const RandomKey& key, DType dtype) {
    const auto [centre, scale] = convert(opmath(dtype), mean, deviation);
    const double share = is_complex(self.dtype()) ? 1 / std::numbers::sqrt2 : 1;
    return (centre + scale * share * key.normal(self.dims(), opmath(dtype))).to(dtype);
  });
}

Value exponential(const Tensor& self, const Coefficient& rate) {
  guard({rate}, [](auto numbers) { return numbers[0] > 0; }, "exponential_ expects lambda > 0.0");
  const DType dtype = opmath(common_float({self}));
  return (-log(RandomKey::of_call().open_uniform(self.dims(), dtype)) / rate.to(dtype))
      .to(self.dtype());
}

// True with probability `p`.
Value toss(const Dims& dims, const Tensor& p) {
  const DType dtype = p.on_host ? f32 : opmath(common_float({p}));
  const Value chance = p.to(dtype);
  const std::string message = "a probability must be between 0 and 1";
  if (p.on_host) {
    guard({p}, [](auto numbers) { return numbers[0] >= 0 && numbers[0] <= 1; }, message);
  } else {
    raise_if(~((chance >= 0) & (chance <= 1)), ErrorKind::runtime, message);
  }
  return RandomKey::of_call().uniform(dims, dtype) < broadcast_to(chance, dims);
}

Value bernoulli(const Tensor& self, const Tensor& p) {
  require(!is_complex(self.dtype()), "not implemented for ", self.dtype());
  return toss(self.dims(), p).to(self.dtype());
}

Values dropout(const Tensor& input, const Tensor& p, std::optional<bool> train) {
  if (!train.value_or(true)) return {input, full(input.dims(), pred, 1)};
  const DType dtype = common_float({input}, true);
  const Value kept = ~toss(input.dims(), p);
  const Value scale = on_host(
      {p}, opmath(dtype), [](auto numbers) { return numbers[0] == 1 ? 0 : 1 / (1 - numbers[0]); });
  return {(widen(input) * kept.to(opmath(dtype)) * scale).to(dtype), kept};
}

Value dropout_backward(const Tensor& grad, const Tensor& mask, const Tensor& scale) {
  const DType wide = opmath(grad.dtype());
  return (widen(grad) * mask.to(wide) * scale.to(wide)).to(grad.dtype());
}

// The highest whole number up to which the dtype holds them all.
int64_t highest_exact(DType dtype) {
  require(!is_complex(dtype) && !is_float8(dtype), "not implemented for ", dtype);
  if (is_float(dtype))
    return int64_t{1} << (dtype == f64 ? 53 : dtype == f32 ? 24 : dtype == f16 ? 11 : 8);
  return dtype == pred
             ? 1
             : INT64_MAX >> std::max(64 - 8 * item_size(dtype) - (is_unsigned(dtype) ? 1 : 0), 0);
}

// From `low` to `last`, both included.
Value integers(const Tensor& self, const Value& low, const Value& last) {
  const auto [upper, lower] = RandomKey::of_call().bits(self.dims());
  const Value bits = upper.to(u64) << 32 | lower.to(u64), count = (last - low + 1).to(u64);
  return (select(count == 0, bits, bits % count).to(i64) + low).to(self.dtype());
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
        return from <= last && from >= bottom && last <= top;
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
  return sort({upper, lower, iota({n}, 0)}, 0,
              [](const Values& a, const Values& b) {
                return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]));
              })[2]
      .to(dtype);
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
  const Value passed = unsqueeze(totals, last) > unsqueeze(draws, last + 1);
  const Value fallback = amax(select(weights > 0, iota(weights.dims(), last), 0), {last}, true);
  return minimum(amin(select(passed, iota(passed.dims(), last + 1), highest(i32)), {last + 1}),
                 fallback)
      .to(i64);
}

const Lowerings lowerings{
    {"uniform_", uniform},
    {"normal_", normal},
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
    {"native_dropout", dropout},
    {"native_dropout_backward", dropout_backward},
};

}  // namespace
}  // namespace systole::lowering

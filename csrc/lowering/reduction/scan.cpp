// Running sums, products and extremes along a dimension.
#include <bit>

#include "lowering/core/lowering.h"
#include "lowering/reduction/reduce.h"

namespace systole::lowering {
namespace {

template <class Operator, int kIdentity>
Value cumulative(const Tensor& self, Dim dim, std::optional<DType> dtype) {
  const DType result = accumulated_type(self, dtype);
  return reshape(scan(at_least_1d(accumuland(self, result)), kIdentity, dim, Operator()),
                 self.dims())
      .to(result);
}

// The index is that of the latest element to equal the extreme. A NaN beats any number.
template <bool kMax>
Values running_extreme(const Tensor& self, Dim dim) {
  const Value x = at_least_1d(widen(self));
  const Value best =
      kMax ? scan(x, lowest(x.dtype()), dim, maximum) : scan(x, highest(x.dtype()), dim, minimum);
  const Value position = iota(x.dims(), dim, index_type(x.size(dim)));
  const Value index = scan(select((x == best) | is_nan(x), position, 0), 0, dim, maximum);
  return {reshape(best, self.dims()).to(self.dtype()), reshape(index, self.dims()).to(i64)};
}

// Adds two numbers that are each held as (shift, factor), for factor * exp(shift).
Values add_scaled(const Values& a, const Values& b) {
  const Value rises = real(a[0]) < real(b[0]), shift = select(rises, b[0], a[0]);
  // The difference of two equal infinities would be NaN.
  const Value ratio = select(a[0] == b[0], 1, exp(select(rises, a[0], b[0]) - shift));
  return {shift, select(rises, a[1] * ratio + b[1], a[1] + b[1] * ratio)};
}

// One logarithm at the end rounds once; one in each step would lose small terms to a large shift.
Value logcumsumexp(const Tensor& self, Dim dim) {
  const DType result = common_float({self}, true);
  if (self.numel() <= 1) return self;
  const Value x = widen(self);
  const int64_t size = x.size(dim);
  require(size <= INT32_MAX, "too many elements");
  // XLA crashes as it rewrites a scan of two arrays, so each step here doubles the sums' length.
  const auto extend = [&](const Value& step, const Values& sums) {
    Values starts(x.rank(), scalar(i32, 0));
    starts[dim] = size - (1 << step);
    const auto earlier = [&](const Value& part, double fill) {
      return dynamic_slice(pad_dim(part, fill, dim, size, 0), starts, x.dims());
    };
    return add_scaled({earlier(sums[0], -kInfinity), earlier(sums[1], 0)}, sums);
  };
  const auto steps = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(size - 1)));
  const Values total = for_loop(steps, {x, select(is_nan(x), x, 1)}, extend);
  return (total[0] + log(total[1])).to(result);
}

const Lowerings lowerings{
    {"cumsum", cumulative<std::plus<>, 0>}, {"cumprod", cumulative<std::multiplies<>, 1>},
    {"cummax", running_extreme<true>},      {"cummin", running_extreme<false>},
    {"_logcumsumexp", logcumsumexp},
};

}  // namespace
}  // namespace systole::lowering

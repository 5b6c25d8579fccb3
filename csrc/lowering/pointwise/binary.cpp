// Functions of two tensors beyond arithmetic: sums of exponentials, entropies and divisors.
#include <numbers>

#include "lowering/core/pointwise.h"

namespace systole::lowering {
namespace {

// In the base whose natural logarithm is `unit`.
Value log_of_sum(const Value& a, const Value& b, double unit) {
  const Value ordered = real(a) < real(b);
  const Value larger = select(ordered, b, a), smaller = select(ordered, a, b);
  // Equal infinities have no difference.
  const Value gap = select(a == b, 0, smaller - larger);
  return larger + log1p(exp(gap * unit)) / unit;
}

Value logaddexp(const Value& a, const Value& b) { return log_of_sum(a, b, 1); }
Value logaddexp2(const Value& a, const Value& b) { return log_of_sum(a, b, std::numbers::ln2); }

template <auto Logarithm>
Value times_log(const Value& x, const Value& y) {
  return select((x == 0) & ~is_nan(y), 0, x * Logarithm(y));
}

Value entropy(const Value& x) { return select(x < 0, -kInfinity, select(x == 0, 0, -x * log(x))); }

Value heaviside(const Tensor& self, const Tensor& at_zero) {
  require(self.dtype() == at_zero.dtype() && destination_dtype(self.dtype()) == self.dtype(),
          "dtypes differ");
  return select(self == 0, at_zero, (self > 0).to(self.dtype()));
}

Value gcd(const Tensor& self, const Tensor& other) {
  const DType result = result_type({self, other});
  require(is_integer(result), "not implemented for ", result);
  const Dims dims = broadcast_dims(self.dims(), other.dims());
  return while_loop(
      {broadcast_to(abs(self.to(result)), dims), broadcast_to(abs(other.to(result)), dims)},
      [](const Values& pair) { return any(pair[0]); },
      [](const Values& pair) {
        const Value done = pair[0] == 0;
        return Values{select(done, 0, pair[1] % pair[0]), select(done, pair[1], pair[0])};
      })[1];
}

Value lcm(const Tensor& self, const Tensor& other) {
  const Value divisor = gcd(self, other);
  // Narrow integers multiply as C's `int`, and wrap only after losing their sign.
  const DType result = divisor.dtype(), wide = item_size(result) < 4 ? i32 : result;
  const Value multiple = (self.to(result) / divisor).to(wide) * other.to(result).to(wide);
  return select(divisor == 0, 0, abs(multiple)).to(result);
}

const PointwiseLowerings lowerings{
    {"logaddexp", floating_pair<logaddexp, Domain::complex>},
    {"logaddexp2", floating_pair<logaddexp2>},
    {"xlogy.Tensor", promoting_pair<times_log<hlo::log>>},
    {"special_xlog1py", promoting_pair<times_log<hlo::log1p>>},
    {"special_entr", promoting<entropy, Domain::real>},
    {"heaviside", heaviside},
    {"gcd", gcd},
    {"lcm", lcm},
};

}  // namespace
}  // namespace systole::lowering

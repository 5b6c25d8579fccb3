// Sums, products, quotients, powers and bounds of elements.
#include "lowering/core/forms.h"
#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"

namespace systole::lowering {
namespace {

DType number_type(const Tensors& tensors) {
  const DType result = result_type(tensors);
  require(result != pred, "not defined for bool");
  return result;
}

// `alpha * x`. Multiplying by 1 + 0i would turn an infinite part into NaN.
Value scaled(const Value& x, const Coefficient& alpha, DType result) {
  require(result == pred ? !is_inexact(alpha.dtype())
                         : alpha.dtype() != pred && can_cast(alpha.dtype(), result),
          "alpha does not suit ", result);
  const Value factor = alpha.checked_to(x.dtype());
  return is_complex(result) ? select(factor == 1, x, factor * x) : factor * x;
}

Value add(const Tensor& self, const Tensor& other, const Coefficient& alpha) {
  const DType result = result_type({self, other});
  return (widen(self, result) + scaled(widen(other, result), alpha, result)).to(result);
}

Value sub(const Tensor& self, const Tensor& other, const Coefficient& alpha) {
  require(self.dtype() != pred && other.dtype() != pred, "bools do not subtract");
  const DType result = result_type({self, other});
  return (widen(self, result) - scaled(widen(other, result), alpha, result)).to(result);
}

Value mul(const Tensor& self, const Tensor& other) {
  const DType result = result_type({self, other});
  return (widen(self, result) * widen(other, result)).to(result);
}

Value true_divide(const Tensor& self, const Tensor& other) {
  const DType result = inexact(result_type({self, other}));
  return (widen(self, result) / widen(other, result)).to(result);
}

// The operands of an op that rounds a quotient. An integer divisor must not be zero.
template <Value (*Formula)(const Value&, const Value&)>
Value dividing(const Tensor& self, const Tensor& other) {
  const DType result = number_type({self, other});
  const Value a = self.to(result).to(opmath(result)), b = other.to(result).to(opmath(result));
  if (is_integer(result) && a.numel() > 0) {
    if (other.on_host) {
      guard({other}, [](auto numbers) { return numbers[0] != 0; }, "ZeroDivisionError");
    } else {
      raise_if(b == 0, ErrorKind::runtime, "ZeroDivisionError");
    }
  }
  return Formula(a, b).to(result);
}

// Whether rounding the quotient down differs from rounding it towards zero.
Value rounds_away(const Value& rest, const Value& b) {
  return (rest != 0) & ((rest < 0) != (b < 0));
}

Value fmod(const Value& a, const Value& b) { return a % b; }

Value remainder(const Value& a, const Value& b) {
  const Value rest = a % b;
  return select(rounds_away(rest, b), rest + b, rest);
}

Value trunc_divide(const Value& a, const Value& b) {
  require(!is_complex(a.dtype()), "complex quotients do not round");
  return is_float(a.dtype()) ? trunc(a / b) : a / b;
}

Value floor_divide(const Value& a, const Value& b) {
  const Value rest = a % b, one_less = rounds_away(rest, b).to(a.dtype());
  if (!is_float(a.dtype())) return a / b - one_less;
  // Taking the remainder off first keeps a quotient just under an integer from rounding up to it.
  const Value quotient = round_even((a - rest) / b - one_less);
  return select(b == 0, a / b, select(quotient == 0, sign(a) * sign(b) * 0.0, quotient));
}

Value divide(const Tensor& self, const Tensor& other, const std::optional<std::string>& rounding) {
  if (!rounding) return true_divide(self, other);
  require(rounding == "floor" || rounding == "trunc", "unknown rounding mode");
  return rounding == "floor" ? dividing<floor_divide>(self, other)
                             : dividing<trunc_divide>(self, other);
}

// By squaring, over every bit that can matter. XLA's own stops at six bits of the exponent.
Value integer_power(const Value& base, const Value& exponent) {
  const Dims dims = broadcast_dims(base.dims(), exponent.dims());
  const Value raised = while_loop(
      {full(dims, base.dtype(), 1), broadcast_to(base, dims), maximum(exponent, 0)},
      [](const Values& state) { return any(state[2]); },
      [](const Values& state) {
        return Values{select((state[2] & 1) == 1, state[0] * state[1], state[0]),
                      state[1] * state[1], state[2] >> 1};
      })[0];
  const Value inverse = select(abs(base) != 1, 0, select((exponent & 1) == 1, base, 1));
  return select(exponent < 0, inverse, raised);
}

Value pow(const Tensor& self, const Tensor& exponent) {
  const DType result = result_type({self, exponent});
  if (result == pred) return self.to(pred) | ~exponent.to(pred);
  const Value x = widen(self, result), y = widen(exponent, result);
  if (is_integer(result)) return integer_power(x, y);
  if (!is_complex(result)) return power(x, y).to(result);
  return select(y == 0, 1, select((x == 0) & (real(y) > 0), 0, power(x, y)));
}

// The exponents that PyTorch computes exactly. A round one is a constant, so one branch remains.
Value pow_number(const Tensor& self, const Coefficient& exponent) {
  const DType result = result_type({self, exponent});
  if (!is_inexact(result)) {
    guard_not_negative(exponent, "Integers to negative integer powers are not allowed.");
    return pow(self, exponent);
  }
  const Value x = widen(self, result), y = exponent.to(x.dtype());
  Value raised = pow(x, y);
  const std::pair<double, Value> exact[]{{1, x},
                                         {2, x * x},
                                         {3, x * x * x},
                                         {0.5, mirrored<hlo::sqrt>(x)},
                                         {-0.5, mirrored<rsqrt>(x)},
                                         {-1, 1 / x},
                                         {-2, 1 / (x * x)}};
  for (const auto& [number, value] : exact) raised = select(y == number, value, raised);
  return raised.to(result);
}

Value addcmul(const Tensor& self, const Tensor& a, const Tensor& b, const Tensor& value) {
  const DType result = number_type({self, a, b});
  return (widen(self, result) +
          value.checked_to(opmath(result)) * widen(a, result) * widen(b, result))
      .to(result);
}

Value addcdiv(const Tensor& self, const Tensor& a, const Tensor& b, const Tensor& value) {
  require(is_inexact(a.dtype()) || is_inexact(b.dtype()), "integers do not divide here");
  const DType result = result_type({self, a, b});
  const Value total =
      (widen(self, result) + value.checked_to(opmath(result)) * widen(a, result) / widen(b, result))
          .to(result);
  // It ends Adam's step, and a convolution's weight is short in its last dimension.
  return self.dims() == a.dims() && a.dims() == b.dims() ? forms().in_one_loop(total) : total;
}

Value lerp(const Tensor& self, const Tensor& end, const Tensor& weight) {
  const DType result = common_float({self, end, weight.rank() > 0 ? weight : end}, true);
  const Value a = widen(self), b = widen(end), w = weight.to(opmath(result));
  // Starting from the nearer end makes both ends exact.
  const Value near_start = abs(w) < 0.5;
  return (select(near_start, a, b) + select(near_start, w, w - 1) * (b - a)).to(result);
}

template <Value (*Pick)(const Operand&, const Operand&), bool kSkipsNan>
Value extremum(const Tensor& self, const Tensor& other) {
  const auto [a, b] = convert(result_type({self, other}), self, other);
  return kSkipsNan ? select(is_nan(a), b, select(is_nan(b), a, Pick(a, b))) : Pick(a, b);
}

Value clamp_between(const Tensor& self, const Tensor& low, const Tensor& high) {
  require(low.defined() || high.defined(), "there is no bound");
  const DType result = result_type({self, low, high});
  Value x = self.to(result);
  if (low.defined()) x = maximum(x, low.checked_to(result));
  return high.defined() ? minimum(x, high.checked_to(result)) : x;
}

Value clamp_min(const Tensor& self, const Tensor& low) { return clamp_between(self, low, {}); }
Value clamp_max(const Tensor& self, const Tensor& high) { return clamp_between(self, {}, high); }

Value rsub(const Tensor& self, const Tensor& other, const Coefficient& alpha) {
  return sub(other, self, alpha);
}

const PointwiseLowerings lowerings{
    {"add.Tensor", add},
    {"add.Scalar", add},
    {"sub.Tensor", sub},
    {"sub.Scalar", sub},
    {"mul.Tensor", mul},
    {"mul.Scalar", mul},
    {"div.Tensor", true_divide},
    {"div.Scalar", true_divide},
    {"div.Tensor_mode", divide},
    {"rsub.Tensor", ordered<second_leads, rsub>},
    {"floor_divide", dividing<floor_divide>},
    {"fmod.Tensor", dividing<fmod>},
    {"remainder.Tensor", dividing<remainder>},
    {"remainder.Scalar_Tensor", dividing<remainder>},
    {"pow.Tensor_Tensor", pow},
    {"pow.Tensor_Scalar", ordered<as_unary, pow_number>},
    {"pow.Scalar", ordered<contiguous, pow>},
    {"addcmul", addcmul},
    {"addcdiv", addcdiv},
    {"lerp.Scalar", lerp},
    {"lerp.Tensor", lerp},
    {"maximum", extremum<maximum, false>},
    {"minimum", extremum<minimum, false>},
    {"fmax", extremum<maximum, true>},
    {"fmin", extremum<minimum, true>},
    {"clamp", ordered<as_unary, clamp_between>},
    {"clamp.Tensor", clamp_between},
    {"clamp_min", ordered<as_unary, clamp_min>},
    {"clamp_min.Tensor", clamp_min},
    {"clamp_max", ordered<as_unary, clamp_max>},
    {"clamp_max.Tensor", clamp_max},
};

}  // namespace
}  // namespace systole::lowering

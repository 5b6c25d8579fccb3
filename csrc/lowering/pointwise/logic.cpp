// Comparisons, boolean and bitwise ops, and choices by a mask.
#include "lowering/core/lowering.h"

namespace systole::lowering {
namespace {

template <class Operator>
Value promoted(const Tensor& self, const Tensor& other) {
  const auto [a, b] = convert(result_type({self, other}), self, other);
  return Operator()(a, b);
}

template <class Operator>
Value logical(const Tensor& self, const Tensor& other) {
  return Operator()(self.to(pred), other.to(pred));
}

struct ShiftLeft {
  Value operator()(const Value& a, const Value& b) const { return a << b; }
};

struct ShiftRight {
  Value operator()(const Value& a, const Value& b) const { return a >> b; }
};

Value where(const Tensor& condition, const Tensor& self, const Tensor& other) {
  require(condition.dtype() == pred || condition.dtype() == u8, "the condition must be boolean");
  const auto [a, b] = convert(result_type({self, other}), self, other);
  return select(condition.to(pred), a, b);
}

// PyTorch reads a fill value on the device as a number too, and so checks that it fits.
Value fitted(const Tensor& value, DType dtype) {
  if (value.on_host || value.dtype() == dtype || dtype == pred) return value.checked_to(dtype);
  const Value converted = value.to(dtype), x = real(widen(value));
  Value lost = is_complex(dtype) ? scalar(pred, 0) : imag(value) != 0;
  if (is_inexact(dtype)) {
    lost = lost | (is_finite(value) & ~is_finite(converted));
  } else if (is_float(x.dtype())) {
    lost = lost | (trunc(x) != converted.to(x.dtype()));
  } else {
    // A negative integer may wrap around once in an unsigned dtype.
    const Value size = is_unsigned(dtype) ? abs(x) : x;
    lost = size.to(dtype).to(i64) != size.to(i64);
  }
  raise_if(lost, ErrorKind::runtime,
           concat("value cannot be converted to type ", dtype, " without overflow"));
  return converted;
}

Value masked_fill(const Tensor& self, const Tensor& mask, const Tensor& value) {
  require(value.rank() == 0, "the value must have no dimensions");
  return select(mask, fitted(value, self.dtype()), self);
}

template <int kSign>
Value is_signed_infinity(const Tensor& self) {
  require(!is_complex(self.dtype()), "complex infinities have no sign");
  return is_float(self.dtype()) ? widen(self) == kSign * kInfinity : zeros(self.dims(), pred);
}

const PointwiseLowerings lowerings{
    {"eq.Tensor", promoted<std::equal_to<>>},
    {"eq.Scalar", promoted<std::equal_to<>>},
    {"ne.Tensor", promoted<std::not_equal_to<>>},
    {"ne.Scalar", promoted<std::not_equal_to<>>},
    {"lt.Tensor", promoted<std::less<>>},
    {"lt.Scalar", promoted<std::less<>>},
    {"le.Tensor", promoted<std::less_equal<>>},
    {"le.Scalar", promoted<std::less_equal<>>},
    {"gt.Tensor", promoted<std::greater<>>},
    {"gt.Scalar", promoted<std::greater<>>},
    {"ge.Tensor", promoted<std::greater_equal<>>},
    {"ge.Scalar", promoted<std::greater_equal<>>},
    {"logical_and", logical<std::bit_and<>>},
    {"logical_or", logical<std::bit_or<>>},
    {"logical_xor", logical<std::bit_xor<>>},
    {"logical_not", [](const Tensor& self) { return ~self.to(pred); }},
    {"bitwise_and.Tensor", promoted<std::bit_and<>>},
    {"bitwise_or.Tensor", promoted<std::bit_or<>>},
    {"bitwise_xor.Tensor", promoted<std::bit_xor<>>},
    {"bitwise_not", [](const Tensor& self) { return ~self; }},
    {"bitwise_left_shift.Tensor", promoted<ShiftLeft>},
    {"bitwise_right_shift.Tensor", promoted<ShiftRight>},
    {"__lshift__.Tensor", promoted<ShiftLeft>},
    {"__lshift__.Scalar", promoted<ShiftLeft>},
    {"__ilshift__.Tensor", promoted<ShiftLeft>},
    {"__ilshift__.Scalar", promoted<ShiftLeft>},
    {"__rshift__.Tensor", promoted<ShiftRight>},
    {"__rshift__.Scalar", promoted<ShiftRight>},
    {"__irshift__.Tensor", promoted<ShiftRight>},
    {"__irshift__.Scalar", promoted<ShiftRight>},
    {"isnan", [](const Tensor& self) { return is_nan(self); }},
    {"isinf", [](const Tensor& self) { return is_inf(widen(self)); }},
    {"isposinf", is_signed_infinity<1>},
    {"isneginf", is_signed_infinity<-1>},
    {"signbit", [](const Tensor& self) { return sign_bit(self); }},
    {"where.self", where},
};

const Lowerings row_major{
    {"masked_fill.Scalar", masked_fill},
    {"masked_fill.Tensor", masked_fill},
};

}  // namespace
}  // namespace systole::lowering

#pragma once

#include <concepts>
#include <limits>

#include "hlo/builder.h"

// Constants and elementwise ops. Operands broadcast, but dtypes never convert silently.
namespace systole::hlo {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// A value, or a C++ number that takes the dtype of the values beside it.
struct Operand {
  Operand(const Value& value) : value(value), literal(false) {}
  template <std::integral T>
  Operand(T number) : real(static_cast<double>(number)), integer(static_cast<int64_t>(number)) {}
  Operand(double number) : real(number), exact(false) {}

  Value as(DType dtype) const;

  Value value;
  double real = 0;
  int64_t integer = 0;
  bool exact = true;
  bool literal = true;
};

// `fill` is a number, or a value that is converted and broadcast.
Value full(const Dims& dims, DType dtype, const Operand& fill);
Value scalar(DType dtype, const Operand& number);
Value full_like(const Value& like, const Operand& fill);
Value zeros(const Dims& dims, DType dtype);
Value zeros_like(const Value& like);
// The identities of max and min: infinite for floats.
Value lowest(DType dtype);
Value highest(DType dtype);
// The narrowest dtype that counts to `size`.
constexpr DType index_type(int64_t size) { return size > INT32_MAX ? i64 : i32; }
// Each element's index along `dim`, and its row-major index in the whole array.
Value iota(const Dims& dims, int64_t dim, DType dtype = i32);
Value flat_iota(const Dims& dims, DType dtype = i32);
// Between dtypes of two sizes, the narrower side has one more dimension, at the end.
Value bitcast(const Value& x, DType dtype);

Value operator+(const Operand& a, const Operand& b);  // On `pred`, or.
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);  // On `pred`, and.
Value operator/(const Operand& a, const Operand& b);  // Integers truncate.
Value operator%(const Operand& a, const Operand& b);  // Has the sign of `a`.
Value operator&(const Operand& a, const Operand& b);
Value operator|(const Operand& a, const Operand& b);
Value operator^(const Operand& a, const Operand& b);
Value operator<<(const Operand& a, const Operand& b);
Value operator>>(const Operand& a, const Operand& b);  // Arithmetic on signed dtypes.
Value operator==(const Operand& a, const Operand& b);
Value operator!=(const Operand& a, const Operand& b);
Value operator<(const Operand& a, const Operand& b);
Value operator<=(const Operand& a, const Operand& b);
Value operator>(const Operand& a, const Operand& b);
Value operator>=(const Operand& a, const Operand& b);
Value operator-(const Value& x);
Value operator~(const Value& x);

// These three pass NaN on.
Value maximum(const Operand& a, const Operand& b);
Value minimum(const Operand& a, const Operand& b);
Value clamp(const Value& x, const Operand& low, const Operand& high);
Value power(const Operand& a, const Operand& b);
Value atan2(const Operand& a, const Operand& b);
Value select(const Value& condition, const Operand& a, const Operand& b);

// Any elementwise op of hlo/opcode.h, whose result has the type of its operands.
Value unary(Opcode opcode, const Value& x);
Value binary(Opcode opcode, const Operand& a, const Operand& b);

// `x` is computed once, into memory, and not again inside each op that uses it.
Value barrier(const Value& x);

Value abs(const Value& x);
Value sign(const Value& x);
Value floor(const Value& x);
Value ceil(const Value& x);
Value trunc(const Value& x);
Value round_even(const Value& x);
Value exp(const Value& x);
Value expm1(const Value& x);
Value log(const Value& x);
Value log1p(const Value& x);
Value sqrt(const Value& x);
Value rsqrt(const Value& x);
Value sin(const Value& x);
Value cos(const Value& x);
Value tanh(const Value& x);
Value logistic(const Value& x);
Value erf(const Value& x);
Value is_nan(const Value& x);
Value is_inf(const Value& x);
Value is_finite(const Value& x);
Value sign_bit(const Value& x);

// These accept real values too.
Value real(const Value& x);
Value imag(const Value& x);
Value conj(const Value& x);
Value squared_magnitude(const Value& x);
Value complex(const Operand& real, const Operand& imag);

}  // namespace systole::hlo

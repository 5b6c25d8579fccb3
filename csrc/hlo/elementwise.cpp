#include "hlo/elementwise.h"

#include <bit>
#include <cmath>

#include "base/invariant.h"
#include "hlo/attributes.h"
#include "hlo/float8.h"
#include "hlo/movement.h"

namespace systole::hlo {
namespace {

Value constant(DType dtype, uint64_t bits) {
  return emit(Opcode::constant, {}, {dtype, {}}, attr::Constant{dtype, static_cast<int64_t>(bits)});
}

Values unify(const Operand& a, const Operand& b, const Dims& least = {}) {
  expect(!a.literal || !b.literal, "two numbers need a dtype");
  const DType dtype = (a.literal ? b : a).value.dtype();
  const Value x = a.as(dtype), y = b.as(dtype);
  expect(x.dtype() == y.dtype(), "dtypes differ: ", x.type(), " and ", y.type());
  const Dims dims = broadcast_dims(broadcast_dims(x.dims(), y.dims()), least);
  return {broadcast_to(x, dims), broadcast_to(y, dims)};
}

bool is_pred(const Operand& a, const Operand& b) {
  return (a.literal ? b : a).value.dtype() == pred;
}

Value compare(Comparison direction, const Operand& a, const Operand& b) {
  const Values operands = unify(a, b);
  const bool ordered = direction != Comparison::eq && direction != Comparison::ne;
  require(!ordered || !is_complex(operands[0].dtype()), "complex numbers have no order");
  return emit(Opcode::compare, operands, {pred, operands[0].dims()},
              attr::Compare{direction, is_signed_integer(operands[0].dtype())});
}

// An op that only some dtypes have: those for which `allowed` holds.
Value restricted(bool (*allowed)(DType), Opcode opcode, const Operand& a, const Operand& b) {
  Value result = binary(opcode, a, b);
  require(allowed(result.dtype()), traits(opcode).spelling, " is not defined for ", result.dtype());
  return result;
}

Value restricted(bool (*allowed)(DType), Opcode opcode, const Value& x) {
  require(allowed(x.dtype()), traits(opcode).spelling, " is not defined for ", x.dtype());
  return unary(opcode, x);
}

bool is_number(DType dtype) { return dtype != pred; }
bool is_bits(DType dtype) { return !is_inexact(dtype); }
bool is_ordered(DType dtype) { return !is_complex(dtype); }
bool is_real_number(DType dtype) { return is_number(dtype) && is_ordered(dtype); }

}  // namespace

Value Operand::as(DType dtype) const {
  if (!literal) return value;
  if (dtype == pred) return constant(pred, real != 0 ? 1 : 0);
  if (is_complex(dtype)) return complex(as(real_type(dtype)), 0);
  if (dtype == f64) return constant(f64, std::bit_cast<uint64_t>(real));
  if (is_float(dtype)) {
    return constant(f32, std::bit_cast<uint32_t>(static_cast<float>(real))).to(dtype);
  }
  require(exact || (std::abs(real) < 0x1p63 && real == std::trunc(real)), real, " is no integer");
  const int spare = 64 - 8 * item_size(dtype);
  const auto bits = static_cast<uint64_t>(exact ? integer : static_cast<int64_t>(real)) << spare;
  return constant(dtype, is_unsigned(dtype)
                             ? bits >> spare
                             : static_cast<uint64_t>(static_cast<int64_t>(bits) >> spare));
}

Value Value::to(DType target) const {
  if (dtype() == target) return *this;
  if (target == pred) return *this != 0;
  if (is_complex(dtype()) && !is_complex(target)) return real(*this).to(target);
  if (is_complex(target))
    return complex(real(*this).to(real_type(target)), imag(*this).to(real_type(target)));
  // XLA saturates where PyTorch wraps around.
  if (is_float(dtype()) && is_integer(target) && item_size(target) < 4) return to(i32).to(target);
  // PyTorch rounds to float8 from float32.
  if (is_float8(target)) {
    Value wide = to(f32);
    // XLA's own overflow misses the numbers that round to 512.
    if (target == f8e4m3fn)
      wide = e4m3fn_saturates ? clamp(wide, -448, 448) : select(abs(wide) > 464, kNaN, wide);
    // These spend -0's bits on NaN, and one of XLA's emitters underflows to them.
    if (target == f8e4m3fnuz) wide = select(abs(wide) <= 0x1p-11, 0, wide);
    if (target == f8e5m2fnuz) wide = select(abs(wide) <= 0x1p-18, 0, wide);
    // That emitter also rounds to float16 first. Once rounded to odd, a number is not moved by
    // that.
    constexpr int kDropped = (1 << 17) - 1;
    const Value bits = bitcast(wide, i32);
    wide = bitcast((bits | ((bits & kDropped) + kDropped)) & ~kDropped, f32);
    return emit(Opcode::convert, {wide}, {target, dims()});
  }
  return emit(Opcode::convert, {*this}, {target, dims()});
}

Value full(const Dims& dims, DType dtype, const Operand& fill) {
  return broadcast_to(fill.as(dtype).to(dtype), dims);
}

Value scalar(DType dtype, const Operand& number) { return full({}, dtype, number); }
Value full_like(const Value& like, const Operand& fill) {
  return full(like.dims(), like.dtype(), fill);
}
Value zeros(const Dims& dims, DType dtype) { return full(dims, dtype, 0); }
Value zeros_like(const Value& like) { return full_like(like, 0); }

Value lowest(DType dtype) {
  if (is_inexact(dtype)) return scalar(dtype, -kInfinity);
  return scalar(dtype, is_signed_integer(dtype) ? ~uint64_t{0} << (8 * item_size(dtype) - 1) : 0);
}

Value highest(DType dtype) { return is_inexact(dtype) ? scalar(dtype, kInfinity) : ~lowest(dtype); }

Value iota(const Dims& dims, int64_t dim, DType dtype) {
  expect(dim >= 0 && dim < std::ssize(dims), "no dimension ", dim, " in ", to_string(dims));
  const DType counter = is_integer(dtype) ? dtype : index_type(dims[dim]);
  return emit(Opcode::iota, {}, {counter, dims}, attr::Iota{dim}).to(dtype);
}

Value flat_iota(const Dims& dims, DType dtype) {
  if (dims.empty()) return scalar(dtype, 0);
  Value index = iota(dims, 0, dtype);
  for (int64_t dim = 1; dim < std::ssize(dims); ++dim) {
    index = index * dims[dim] + iota(dims, dim, dtype);
  }
  return index;
}

Value bitcast(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  require(is_real_number(x.dtype()) && is_real_number(dtype), "cannot bitcast ", x.type());
  const int from = item_size(x.dtype()), to = item_size(dtype);
  Dims dims = x.dims();
  if (from > to) dims.push_back(from / to);
  if (from < to) {
    expect(x.size(-1) == to / from, "cannot bitcast ", x.type(), " to ", dtype);
    dims.pop_back();
  }
  return emit(Opcode::bitcast_convert, {x}, {dtype, dims});
}

Value unary(Opcode opcode, const Value& x) { return emit(opcode, {x}, x.type()); }

Value binary(Opcode opcode, const Operand& a, const Operand& b) {
  const Values operands = unify(a, b);
  return emit(opcode, operands, operands[0].type());
}

Value barrier(const Value& x) { return unary(Opcode::optimization_barrier, x); }

Value operator+(const Operand& a, const Operand& b) {
  return binary(is_pred(a, b) ? Opcode::bit_or : Opcode::add, a, b);
}
Value operator*(const Operand& a, const Operand& b) {
  return binary(is_pred(a, b) ? Opcode::bit_and : Opcode::multiply, a, b);
}
Value operator-(const Operand& a, const Operand& b) {
  return restricted(is_number, Opcode::subtract, a, b);
}
Value operator/(const Operand& a, const Operand& b) {
  return restricted(is_number, Opcode::divide, a, b);
}
Value operator%(const Operand& a, const Operand& b) {
  return restricted(is_real_number, Opcode::remainder, a, b);
}
Value operator&(const Operand& a, const Operand& b) {
  return restricted(is_bits, Opcode::bit_and, a, b);
}
Value operator|(const Operand& a, const Operand& b) {
  return restricted(is_bits, Opcode::bit_or, a, b);
}
Value operator^(const Operand& a, const Operand& b) {
  return restricted(is_bits, Opcode::bit_xor, a, b);
}
Value operator<<(const Operand& a, const Operand& b) {
  return restricted(is_integer, Opcode::shift_left, a, b);
}

Value operator>>(const Operand& a, const Operand& b) {
  const bool logical = is_unsigned((a.literal ? b : a).value.dtype());
  return restricted(is_integer,
                    logical ? Opcode::shift_right_logical : Opcode::shift_right_arithmetic, a, b);
}

Value operator==(const Operand& a, const Operand& b) { return compare(Comparison::eq, a, b); }
Value operator!=(const Operand& a, const Operand& b) { return compare(Comparison::ne, a, b); }
Value operator<(const Operand& a, const Operand& b) { return compare(Comparison::lt, a, b); }
Value operator<=(const Operand& a, const Operand& b) { return compare(Comparison::le, a, b); }
Value operator>(const Operand& a, const Operand& b) { return compare(Comparison::gt, a, b); }
Value operator>=(const Operand& a, const Operand& b) { return compare(Comparison::ge, a, b); }
Value operator-(const Value& x) {
  return is_unsigned(x.dtype()) ? 0 - x : restricted(is_number, Opcode::negate, x);
}
Value operator~(const Value& x) { return restricted(is_bits, Opcode::bit_not, x); }

Value maximum(const Operand& a, const Operand& b) {
  return restricted(is_ordered, is_pred(a, b) ? Opcode::bit_or : Opcode::maximum, a, b);
}
Value minimum(const Operand& a, const Operand& b) {
  return restricted(is_ordered, is_pred(a, b) ? Opcode::bit_and : Opcode::minimum, a, b);
}
Value clamp(const Value& x, const Operand& low, const Operand& high) {
  return minimum(maximum(x, low), high);
}
Value power(const Operand& a, const Operand& b) {
  return restricted(is_number, Opcode::power, a, b);
}
Value atan2(const Operand& a, const Operand& b) {
  return restricted(is_float, Opcode::atan2, a, b);
}

Value select(const Value& condition, const Operand& a, const Operand& b) {
  expect(condition.dtype() == pred, "a condition must be boolean, not ", condition.dtype());
  const Values choices = unify(a, b, condition.dims());
  return emit(Opcode::select, {broadcast_to(condition, choices[0].dims()), choices[0], choices[1]},
              choices[0].type());
}

Value abs(const Value& x) {
  if (is_unsigned(x.dtype()) || x.dtype() == pred) return x;
  return emit(Opcode::abs, {x}, {real_type(x.dtype()), x.dims()});
}

Value sign(const Value& x) {
  return is_unsigned(x.dtype()) || x.dtype() == pred ? (x != 0).to(x.dtype())
                                                     : unary(Opcode::sign, x);
}

Value floor(const Value& x) { return restricted(is_float, Opcode::floor, x); }
Value ceil(const Value& x) { return restricted(is_float, Opcode::ceil, x); }
Value trunc(const Value& x) { return select(x < 0, ceil(x), floor(x)); }
Value round_even(const Value& x) { return restricted(is_float, Opcode::round_nearest_even, x); }
Value exp(const Value& x) { return restricted(is_inexact, Opcode::exponential, x); }
Value expm1(const Value& x) { return restricted(is_inexact, Opcode::exponential_minus_one, x); }
Value log(const Value& x) { return restricted(is_inexact, Opcode::log, x); }
Value log1p(const Value& x) { return restricted(is_inexact, Opcode::log_plus_one, x); }
Value sqrt(const Value& x) { return restricted(is_inexact, Opcode::sqrt, x); }
// XLA's own refines the processor's estimate, and misses results that are exact.
Value rsqrt(const Value& x) {
  return is_float(x.dtype()) ? 1 / sqrt(x) : restricted(is_complex, Opcode::rsqrt, x);
}
Value sin(const Value& x) { return restricted(is_inexact, Opcode::sine, x); }
Value cos(const Value& x) { return restricted(is_inexact, Opcode::cosine, x); }
Value tanh(const Value& x) { return restricted(is_inexact, Opcode::tanh, x); }
Value logistic(const Value& x) { return restricted(is_inexact, Opcode::logistic, x); }

// XLA's polynomial stops short of 1, which would leave gelu(-1e30) at -9e22.
Value erf(const Value& x) {
  const Value inner = restricted(is_float, Opcode::erf, x);
  const double limit = x.dtype() == f64 ? 6 : 3.92;
  return select(x > limit, 1, select(x < -limit, -1, inner));
}

Value is_nan(const Value& x) { return is_inexact(x.dtype()) ? x != x : zeros(x.dims(), pred); }

Value is_inf(const Value& x) {
  if (is_complex(x.dtype())) return is_inf(real(x)) | is_inf(imag(x));
  return is_float(x.dtype()) ? abs(x) == kInfinity : zeros(x.dims(), pred);
}

Value is_finite(const Value& x) {
  if (is_complex(x.dtype())) return is_finite(real(x)) & is_finite(imag(x));
  return is_float(x.dtype()) ? emit(Opcode::is_finite, {x}, {pred, x.dims()})
                             : full(x.dims(), pred, 1);
}

Value sign_bit(const Value& x) {
  // Narrowing keeps the sign, and a TPU has no 64-bit bitcast.
  return is_float(x.dtype()) ? bitcast(x.to(f32), i32) < 0 : x < 0;
}

Value real(const Value& x) {
  return is_complex(x.dtype()) ? emit(Opcode::real, {x}, {real_type(x.dtype()), x.dims()}) : x;
}
Value imag(const Value& x) {
  return is_complex(x.dtype()) ? emit(Opcode::imag, {x}, {real_type(x.dtype()), x.dims()})
                               : zeros_like(x);
}
Value conj(const Value& x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }

Value squared_magnitude(const Value& x) {
  return is_complex(x.dtype()) ? real(x) * real(x) + imag(x) * imag(x) : x * x;
}

Value complex(const Operand& real, const Operand& imag) {
  const Values parts = unify(real, imag);
  const DType dtype = parts[0].dtype();
  require(dtype == f32 || dtype == f64, "there is no complex type of ", dtype);
  return emit(Opcode::complex, parts, {complex_type(dtype), parts[0].dims()});
}

}  // namespace systole::hlo

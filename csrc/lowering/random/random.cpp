#include "lowering/random/random.h"

#include <cmath>
#include <numbers>

#include "hlo/threefry.h"
#include "lowering/core/context.h"
#include "lowering/pointwise/floats.h"

namespace systole::lowering {
namespace {

// A whole number of `count` random bits, divided by 2^count.
Value fraction(const std::array<Value, 2>& bits, int count, DType dtype) {
  const auto top = [&](const Value& word, int kept, int scale) {
    return (word >> (32 - kept)).to(i32).to(dtype) * std::ldexp(1.0, -scale);
  };
  return count <= 24 ? top(bits[0], count, count)
                     : top(bits[0], 26, 26) + top(bits[1], count - 26, count);
}

}  // namespace

RandomKey RandomKey::of_call() {
  Context& context = Context::current();
  const Value low = context.scalar({u32, {HostScalar::kRandomLow}});
  return {low, context.scalar({u32, {HostScalar::kRandomHigh}})};
}

RandomKey RandomKey::fork(const Operand& stream) const {
  // No element has an index this high.
  const auto [a, b] = threefry({low, high}, scalar(u32, stream), highest(u32));
  return {a, b};
}

std::array<Value, 2> RandomKey::bits(const Dims& dims) const {
  if (product(dims) <= UINT32_MAX)
    return threefry({low, high}, flat_iota(dims, u32), zeros(dims, u32));
  const Value index = flat_iota(dims, u64);
  return threefry({low, high}, index.to(u32), (index >> 32).to(u32));
}

Value RandomKey::uniform(const Dims& dims, DType dtype) const {
  return fraction(bits(dims), significand_bits(dtype), opmath(dtype)).to(dtype);
}

Value RandomKey::dropped(const Dims& dims, const Operand& p) const {
  const int64_t dim = std::max<int64_t>(std::ssize(dims) - 2, 0);
  if (dims.empty() || std::max(dims[dim], product(with(dims, dim, 1))) > UINT32_MAX)
    return uniform(dims, f32) < p;
  return dropped_at(iota(dims, dim, u32), flat_iota(with(dims, dim, 1), u32), p);
}

Value RandomKey::dropped_at(const Value& row, const Value& place, const Operand& p) const {
  const Value count = round_even(scalar(f32, p) * kMaskRange).to(i32);
  return mask_bits({low, high}, row, place).to(i32) < count;
}

Value RandomKey::open_uniform(const Dims& dims, DType dtype) const {
  const int count = significand_bits(dtype) - 1;
  return fraction(bits(dims), count, dtype) + std::ldexp(0.5, -count);
}

Value RandomKey::normal(const Dims& dims, DType dtype) const {
  return std::numbers::sqrt2 * unary(Opcode::erf_inv, 2 * open_uniform(dims, dtype) - 1);
}

}  // namespace systole::lowering

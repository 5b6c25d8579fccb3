#include "lowering/random/random.h"

#include <cmath>
#include <numbers>

#include "lowering/core/context.h"
#include "lowering/pointwise/floats.h"

namespace systole::lowering {
namespace {

// Threefry-2x32 with 20 rounds (Salmon et al., 2011). Unlike Philox, it needs no 64-bit multiply.
std::array<Value, 2> threefry(const RandomKey& key, Value a, Value b) {
  constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  const std::array schedule{key.low, key.high, key.low ^ key.high ^ 0x1BD11BDA};
  for (int round = 0;; ++round) {
    if (const int injection = round / 4; round % 4 == 0) {
      a = a + schedule[injection % 3];
      b = b + (schedule[(injection + 1) % 3] + injection);
    }
    if (round == 20) return {a, b};
    const int rotation = kRotations[round % 8];
    a = a + b;
    b = (b << rotation | b >> (32 - rotation)) ^ a;
  }
}

Value indices_of(const Dims& dims) {
  return flat_iota(dims, product(dims) <= UINT32_MAX ? u32 : u64);
}

std::array<Value, 2> bits_at(const RandomKey& key, const Value& index) {
  return threefry(key, index.to(u32),
                  index.dtype() == u32 ? zeros_like(index) : (index >> 32).to(u32));
}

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
  const auto [a, b] = threefry(*this, scalar(u32, stream), highest(u32));
  return {a, b};
}

std::array<Value, 2> RandomKey::bits(const Dims& dims) const {
  return bits_at(*this, indices_of(dims));
}

Value RandomKey::uniform(const Dims& dims, DType dtype) const {
  return uniform_at(indices_of(dims), dtype);
}

Value RandomKey::uniform_at(const Value& index, DType dtype) const {
  return fraction(bits_at(*this, index), significand_bits(dtype), opmath(dtype)).to(dtype);
}

Value RandomKey::open_uniform(const Dims& dims, DType dtype) const {
  const int count = significand_bits(dtype) - 1;
  return fraction(bits(dims), count, dtype) + std::ldexp(0.5, -count);
}

Value RandomKey::normal(const Dims& dims, DType dtype) const {
  return std::numbers::sqrt2 * unary(Opcode::erf_inv, 2 * open_uniform(dims, dtype) - 1);
}

}  // namespace systole::lowering

#include "target/cpu/rounding.h"

#include "hlo/rebuilder.h"

namespace systole::target::cpu {
namespace {

using namespace hlo;

// A shorter loop does not repay the time to compile the formula.
constexpr int64_t kLeastElements = 32 << 10;

Value upper_half(const Value& bits) { return bitcast((bits >> 16).to(u16), bf16); }

// To the nearest, and on a tie to the even one. A NaN becomes a quiet one.
Value rounded(const Value& x) {
  const Value bits = bitcast(x, u32);
  return upper_half(select(is_nan(x), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)));
}

// XLA would do these in float32 and round the result, which needs no rounding.
bool is_exact(Opcode opcode) {
  return opcode == Opcode::select || opcode == Opcode::maximum || opcode == Opcode::minimum ||
         opcode == Opcode::negate || opcode == Opcode::abs;
}

class Rounder final : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 private:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    const Type result = type_of(instruction.results[0]);
    if (result.dtype != bf16 || result.numel() < kLeastElements) return copy(instruction, operands);
    if (instruction.opcode == Opcode::convert && operands[0].dtype() == f32)
      return {rounded(operands[0])};
    if (!is_exact(instruction.opcode)) return copy(instruction, operands);
    Values wide;
    for (const Value& x : operands) wide.push_back(x.dtype() == bf16 ? x.to(f32) : x);
    return {upper_half(bitcast(emit(instruction.opcode, wide, {f32, result.dims}), u32))};
  }
};

}  // namespace

Function with_wide_rounding(const Function& function) { return Rounder(function).rebuild(); }

}  // namespace systole::target::cpu

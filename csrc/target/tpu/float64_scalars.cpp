#include "target/tpu/float64_scalars.h"

#include "hlo/elementwise.h"
#include "hlo/rebuilder.h"

namespace systole::target::tpu {
namespace {

using namespace hlo;

bool decodes_float64(const Function& function, const Instruction& instruction) {
  return instruction.opcode == Opcode::bitcast_convert &&
         function.types[instruction.operands[0]].dtype == i64 &&
         function.types[instruction.results[0]].dtype == f64;
}

// For an i32 exponent within float32's range.
Value power_of_two(const Value& exponent) { return bitcast((exponent + 127) << 23, f32).to(f64); }

// Each step is exact, and none leaves float32's range unless the number does.
Value number_of(const Value& bits) {
  constexpr int64_t kOne = int64_t{1} << 52;
  const Value field = (bits >> 52).to(i32) & 0x7ff, fraction = bits & (kOne - 1);
  const Value significand = select(field == 0, fraction, fraction | kOne).to(f64) * 0x1p-52;
  const Value exponent = maximum(field, 1) - 1023;
  Value scale = power_of_two(exponent / 16);
  for (int squarings = 0; squarings < 4; ++squarings) scale = scale * scale;
  const Value finite = significand * power_of_two(exponent % 16) * scale;
  const Value special = select(fraction == 0, full_like(finite, kInfinity), kNaN);
  const Value magnitude = select(field == 0x7ff, special, finite);
  return select(bits < 0, -magnitude, magnitude);
}

class Decoder final : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 private:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (decodes_float64(original_, instruction)) return {number_of(operands[0])};
    return copy(instruction, operands);
  }
};

}  // namespace

Function with_computed_float64_scalars(const Function& function) {
  bool has_any = false;
  for_each_instruction(function.body, [&](const Instruction& instruction) {
    has_any = has_any || decodes_float64(function, instruction);
  });
  return has_any ? Decoder(function).rebuild() : function;
}

}  // namespace systole::target::tpu

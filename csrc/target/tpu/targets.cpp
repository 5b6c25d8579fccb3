#include "target/tpu/targets.h"

#include <algorithm>

namespace systole::lowering {
namespace {

// All that libtpu can do with complex128.
constexpr std::array kComplex128OnTpu{
    Opcode::add,         Opcode::subtract,      Opcode::multiply,
    Opcode::negate,      Opcode::real,          Opcode::imag,
    Opcode::complex,     Opcode::compare,       Opcode::select,
    Opcode::reshape,     Opcode::transpose,     Opcode::broadcast_in_dim,
    Opcode::slice,       Opcode::dynamic_slice, Opcode::dynamic_update_slice,
    Opcode::concatenate, Opcode::pad,           Opcode::gather,
    Opcode::scatter,     Opcode::reduce,        Opcode::dot_general,
    Opcode::while_loop};

void require_tpu_support(const Function& function, const Block& block) {
  const auto is_complex128 = [&](Id id) { return function.types[id].dtype == c128; };
  for (const Instruction& instruction : block.instructions) {
    require(std::ranges::none_of(instruction.operands, is_complex128) ||
                std::ranges::find(kComplex128OnTpu, instruction.opcode) != kComplex128OnTpu.end(),
            "a TPU has no complex128 ", traits(instruction.opcode).spelling);
    for (const Block& region : instruction.regions) require_tpu_support(function, region);
  }
}

}  // namespace

void require_supported(const Function& function, Target target) {
  if (target == Target::tpu) require_tpu_support(function, function.body);
}

}  // namespace systole::lowering

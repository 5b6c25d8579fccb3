#pragma once

#include <algorithm>

#include "hlo/ir.h"

namespace systole::hlo {

// A matrix product or a convolution.
inline bool is_product(const Instruction& instruction) {
  return traits(instruction.opcode).algebra == Algebra::contraction;
}

inline bool has_product(const Function& function) {
  return std::ranges::any_of(function.body.instructions, is_product);
}

}  // namespace systole::hlo

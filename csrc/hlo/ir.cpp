#include "hlo/ir.h"

#include <algorithm>
#include <unordered_set>

namespace systole::hlo {
namespace {

void prune_block(Block& block, std::vector<bool>& used) {
  const auto unused = [&](const Instruction& instruction) {
    return std::ranges::none_of(instruction.results, [&](Id id) { return used[id]; });
  };
  for (Id id : block.results) used[id] = true;
  for (size_t i = block.instructions.size(); i-- > 0;) {
    Instruction& instruction = block.instructions[i];
    if (unused(instruction)) continue;
    for (Id id : instruction.operands) used[id] = true;
    for (Block& region : instruction.regions) prune_block(region, used);
  }
  std::erase_if(block.instructions, unused);
}

}  // namespace

bool is_elementwise(std::string_view name) {
  static const auto& names = *new std::unordered_set<std::string_view>{
      // clang-format off
      "abs", "add", "and", "atan2", "ceil", "compare", "complex", "convert", "cosine", "divide",
      "exponential", "exponential_minus_one", "floor", "imag", "is_finite", "log", "log_plus_one",
      "logistic", "maximum", "minimum", "multiply", "negate", "not", "optimization_barrier", "or",
      "power", "real", "remainder", "round_nearest_even", "rsqrt", "select", "shift_left",
      "shift_right_arithmetic", "shift_right_logical", "sign", "sine", "sqrt", "subtract", "tan",
      "tanh", "xor"
      // clang-format on
  };
  return names.contains(name) || (name.starts_with("chlo.") && name != "chlo.top_k");
}

std::vector<bool> prune(Function& function) {
  std::vector<bool> used(function.types.size());
  prune_block(function.body, used);
  return used;
}

}  // namespace systole::hlo

#include "lowering/targets.h"

#include <algorithm>

namespace systole::lowering {
namespace {

// All that libtpu can do with complex128.
constexpr std::array<std::string_view, 22> kComplex128OnTpu{
    "add",         "subtract",      "multiply",
    "negate",      "real",          "imag",
    "complex",     "compare",       "select",
    "reshape",     "transpose",     "broadcast_in_dim",
    "slice",       "dynamic_slice", "dynamic_update_slice",
    "concatenate", "pad",           "gather",
    "scatter",     "reduce",        "dot_general",
    "while"};

void require_tpu_support(const Function& function, const Block& block) {
  const auto is_complex128 = [&](Id id) { return function.types[id].dtype == c128; };
  for (const Instruction& instruction : block.instructions) {
    require(std::ranges::none_of(instruction.operands, is_complex128) ||
                std::ranges::find(kComplex128OnTpu, instruction.name) != kComplex128OnTpu.end(),
            "a TPU has no complex128 ", instruction.name);
    for (const Block& region : instruction.regions) require_tpu_support(function, region);
  }
}

}  // namespace

void require_supported(const Function& function, Target target) {
  if (target == Target::tpu) require_tpu_support(function, function.body);
}

}  // namespace systole::lowering

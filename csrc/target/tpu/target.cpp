// All that a TPU gets and another target does not.
#include <algorithm>

#include "target/common.h"
#include "target/tpu/identity.h"

namespace systole::target {
namespace {

using hlo::Opcode;

// All that libtpu can do with complex128.
constexpr std::array kComplex128Opcodes{
    Opcode::add,         Opcode::subtract,      Opcode::multiply,
    Opcode::negate,      Opcode::real,          Opcode::imag,
    Opcode::complex,     Opcode::compare,       Opcode::select,
    Opcode::reshape,     Opcode::transpose,     Opcode::broadcast_in_dim,
    Opcode::slice,       Opcode::dynamic_slice, Opcode::dynamic_update_slice,
    Opcode::concatenate, Opcode::pad,           Opcode::gather,
    Opcode::scatter,     Opcode::reduce,        Opcode::dot_general,
    Opcode::while_loop};

void require_supported(const hlo::Function& function, const hlo::Block& block) {
  const auto is_complex128 = [&](hlo::Id id) { return function.types[id].dtype == c128; };
  for (const hlo::Instruction& instruction : block.instructions) {
    require(std::ranges::none_of(instruction.operands, is_complex128) ||
                std::ranges::count(kComplex128Opcodes, instruction.opcode) > 0,
            "a TPU has no complex128 ", traits(instruction.opcode).spelling);
    for (const hlo::Block& region : instruction.regions) require_supported(function, region);
  }
}

Target make() {
  Target target = plain_target("tpu");
  target.jax_platforms = {"tpu"};
  target.links_processes = true;
  // It pads fewer to a tile.
  target.tuning.fewest_rows = 8;
  target.tuning.most_tokens_per_pass = 2048;
  target.facts = {.has_ieee_float64 = false,
                  .has_int64_dot = false,
                  .integer_convolution_bits = 32,
                  .runs_mosaic = true,
                  // It compares a thousand elements at once, but fetches scattered ones singly.
                  .longest_linear_search = 1024};
  target.require_supported = [](const hlo::Function& function) {
    require_supported(function, function.body);
  };
  target.cache_identity = [](const pjrt::Client& client, const std::string& library) {
    return tpu::identity(library, client.kind(client.devices()[0]));
  };
  return target;
}

}  // namespace

const Target& tpu_target() {
  static const auto& target = *new Target(make());
  return target;
}

}  // namespace systole::target

// All that a TPU gets and another target does not.
#include "target/target.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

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

void require_supported(const hlo::Function& function) {
  const auto is_complex128 = [&](hlo::Id id) { return function.types[id].dtype == c128; };
  for_each_instruction(function.body, [&](const hlo::Instruction& instruction) {
    require(std::ranges::none_of(instruction.operands, is_complex128) ||
                std::ranges::count(kComplex128Opcodes, instruction.opcode) > 0,
            "a TPU has no complex128 ", traits(instruction.opcode).spelling);
  });
}

}  // namespace

// Reading all of libtpu would take a second. Its start holds the linker's build ID.
std::string tpu::library_digest(const std::string& library) {
  std::string start(1 << 20, '\0');
  std::ifstream(library, std::ios::binary).read(start.data(), std::ssize(start));
  std::error_code ignored;
  return concat(std::filesystem::file_size(library, ignored), '-', std::hex,
                std::hash<std::string>()(start));
}

std::string tpu::identity(const std::string& library, const std::string& kind) {
  return concat("libtpu ", library_digest(library), '\n', kind, '\n', xla_variables());
}

Target make_tpu() {
  Target target = plain_target("tpu");
  target.jax_platforms = {"tpu"};
  target.links_processes = true;
  // A TPU pads fewer rows to a tile of 8 anyway.
  target.tuning.fewest_rows = 8;
  target.tuning.most_tokens_per_pass = 2048;
  target.facts = {.has_ieee_float64 = false,
                  .has_int64_dot = false,
                  .integer_convolution_bits = 32,
                  .runs_mosaic = true,
                  // It compares a thousand elements at once, but fetches scattered ones singly.
                  .longest_linear_search = 1024};
  target.require_supported = require_supported;
  target.cache_identity = [](const pjrt::Client& client, const std::string& library) {
    return tpu::identity(library, client.kind(client.devices()[0]));
  };
  return target;
}

}  // namespace systole::target

// All that a TPU gets and another target does not.
#include "target/target.h"

#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>

#include "target/tpu/float64_scalars.h"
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

// A TPU keeps arrays in tiles of up to 8 rows of 128, and XLA chooses which two dimensions lie in
// them. This takes it to choose the best two.
int64_t tiled_bytes(std::span<const int64_t> dims, int64_t item_size) {
  constexpr int64_t kRows = 8, kColumns = 128;
  const auto round_up = [](int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; };
  int64_t count = 1;
  for (int64_t size : dims) count *= size;
  if (count == 0 || dims.size() < 2) return round_up(count, kColumns) * item_size;
  int64_t least = INT64_MAX;
  for (const int64_t& columns : dims) {
    for (const int64_t& rows : dims) {
      if (&rows == &columns) continue;
      const auto tile_rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min(rows, kRows)));
      least = std::min(least, count / (rows * columns) * round_up(rows, tile_rows) *
                                  round_up(columns, kColumns));
    }
  }
  return least * item_size;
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
  target.passes.push_back(tpu::with_computed_float64_scalars);
  target.single_op_options = {{"xla_optimization_level", std::string("O1")}};
  target.most_plain_arguments = 2000;
  target.stored_bytes = tiled_bytes;
  target.cache_identity = [](const pjrt::Client& client, const std::string& library) {
    return tpu::identity(library, client.kind(client.devices()[0]));
  };
  return target;
}

}  // namespace systole::target

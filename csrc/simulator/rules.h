#pragma once

#include <optional>
#include <string_view>

#include "base/type.h"

// What we believe a TPU makes of arrays and programs.
namespace systole::simulator {

// In HBM, in the layout whose tiles waste least.
int64_t tiled_bytes(const Type& type);

struct Signature {
  // `declaration` is the line that opens the main function.
  explicit Signature(std::string_view declaration);

  std::vector<Type> parameters, results;
  // For each result, the parameter whose buffer it takes over.
  std::vector<std::optional<size_t>> donors;
};

std::string_view main_declaration(std::string_view stablehlo);

// Fails for a program that a TPU's compiler would refuse. `options` is a CompileOptionsProto.
void require_fit_for_tpu(std::string_view stablehlo, std::string_view options);
// The ids of the chips that run a program together. Empty if any one can run it.
Dims assigned_chips(std::string_view options);

}  // namespace systole::simulator

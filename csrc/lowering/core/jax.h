#pragma once

#include "hlo/library.h"
#include "lowering/core/context.h"

// Calls of functions that JAX lowers. It is asked only when a plan is made.
namespace systole::lowering {

struct JaxRequest {
  std::string function;
  std::vector<double> constants;
  std::vector<Type> operands;
  // If not, Pallas kernels have to be interpreted.
  bool runs_mosaic;
};

struct JaxFunction {
  library::Definition definition;
  std::vector<Type> results;
  // The last result then says whether an integer was too large for a Pallas kernel.
  bool is_checked = false;
};

// The bindings set this. It gives nothing for a function of ours where JAX is not installed.
using JaxLowerer = std::function<std::optional<JaxFunction>(const JaxRequest&)>;
JaxLowerer& jax_lowerer();

std::optional<Values> call_jax(std::string function, std::vector<double> constants,
                               const Values& operands);

}  // namespace systole::lowering

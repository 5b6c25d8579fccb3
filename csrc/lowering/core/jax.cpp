#include "lowering/core/jax.h"

#include "lowering/core/lowering.h"

namespace systole::lowering {
namespace {

Values call_by_name(const Tensors& operands, const std::string& function) {
  std::optional<Values> results = call_jax(function, {}, {operands.begin(), operands.end()});
  if (!results) fail("JAX has no function ", function);
  return *std::move(results);
}

const Lowerings lowerings{
    {"systole::jax(Tensor[] operands, str function) -> Tensor[]", call_by_name},
};

}  // namespace

JaxLowerer& jax_lowerer() {
  static auto& lowerer = *new JaxLowerer;
  return lowerer;
}

std::optional<Values> call_jax(std::string function, std::vector<double> constants,
                               const Values& operands) {
  JaxRequest request{std::move(function), std::move(constants), {}, facts().runs_mosaic};
  for (const Value& operand : operands) request.operands.push_back(operand.type());
  std::optional<JaxFunction> lowered = jax_lowerer()(request);
  if (!lowered) return std::nullopt;
  Values results =
      library::call(std::move(lowered->definition), operands, std::move(lowered->results));
  if (lowered->is_checked) {
    raise_if(results.back(), ErrorKind::runtime,
             "a check in a jax_op failed. An integer that enters a Pallas kernel must fit in the "
             "32 bits that the kernel computes with");
    results.pop_back();
  }
  return results;
}

}  // namespace systole::lowering

#include "lowering/jax.h"

#include "lowering/lowering.h"

namespace systole::lowering {
namespace {

Value narrowed(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const Value narrow = x.to(dtype);
  raise_if(narrow.to(x.dtype()) != x, ErrorKind::runtime,
           "the integer {} does not fit in the 32 bits that JAX computes with. Set "
           "JAX_ENABLE_X64=1 to keep 64",
           x.to(i64));
  return narrow;
}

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
                               Values operands) {
  JaxRequest request{std::move(function), std::move(constants), {}, target()};
  for (const Value& operand : operands) request.operands.push_back(operand.type());
  std::optional<JaxFunction> lowered = jax_lowerer()(request);
  if (!lowered) return std::nullopt;
  for (size_t i = 0; i < operands.size(); ++i)
    operands[i] = narrowed(operands[i], lowered->parameters.at(i).dtype);
  return library::call(std::move(lowered->definition), operands, std::move(lowered->results));
}

}  // namespace systole::lowering

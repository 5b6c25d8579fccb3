// Chooses between an op's two lowerings by the value of a number.
#include "lowering/core/alternatives.h"

#include <torch/library.h>

#include <cmath>
#include <list>

#include "aten/dispatch/kernel.h"

namespace systole::aten {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
// `position` is that of the number among the arguments.
using IsSpecial = bool (*)(Arguments arguments, size_t position);

// The special lowering also refuses what is no order at all.
bool is_special_order(Arguments arguments, size_t position) {
  const c10::IValue& given = arguments[position];
  if (!given.isDouble() && !given.isInt()) return true;
  const double order = given.toScalar().toDouble();
  return order == 0 || order == 1 || order == 2 || !std::isfinite(order);
}

bool has_idle_shift(Arguments arguments, size_t position) {
  const at::Tensor& self = arguments[0].toTensor();
  const Arguments shifts = arguments[position].toListRef(),
                  dims = arguments[position + 1].toListRef();
  for (size_t i = 0; i < std::min(shifts.size(), dims.size()) && self.numel() > 0; ++i) {
    if (shifts[i].toInt() % self.size(dims[i].toInt()) == 0) return true;
  }
  return false;
}

size_t position_of_number(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  const auto is_number = [](const c10::Argument& argument) {
    return argument.name() == "p" || argument.name() == "ord" || argument.name() == "shifts";
  };
  return std::ranges::find_if(arguments, is_number) - arguments.begin();
}

class Chooser final : public c10::OperatorKernel {
 public:
  Chooser(const c10::FunctionSchema& schema, const lowering::Alternatives& lowerings,
          IsSpecial is_special)
      : special_(schema, lowerings.special),
        general_(schema, lowerings.general),
        is_special_(is_special),
        count_(schema.arguments().size()),
        position_(position_of_number(schema)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) const {
    const bool special = is_special_(torch::jit::last(*stack, count_), position_);
    (special ? special_ : general_)(op, keys, stack);
  }

 private:
  Kernel special_, general_;
  IsSpecial is_special_;
  size_t count_, position_;
};

void implement(torch::Library& library, const lowering::Alternatives& given, IsSpecial is_special) {
  // A kernel refers to its lowering until the process ends.
  static auto& kept = *new std::list<lowering::Alternatives>;
  const lowering::Alternatives& lowerings = kept.emplace_back(given);
  for (const char* overload : lowerings.overloads) {
    const c10::OperatorName name = torch::jit::parseName(concat("aten::", overload));
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(
        name.name.c_str(), name.overload_name.c_str());
    library.impl(overload, torch::CppFunction::makeFromBoxedFunctor(
                               std::make_unique<Chooser>(op.schema(), lowerings, is_special)));
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const auto& family : {lowering::norm_lowerings(), lowering::distance_lowerings()}) {
    for (const lowering::Alternatives& lowerings : family)
      implement(m, lowerings, is_special_order);
  }
  implement(m, lowering::roll_lowerings(), has_idle_shift);
}

}  // namespace
}  // namespace systole::aten

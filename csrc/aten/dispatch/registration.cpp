// Finds each lowering's op, and the in-place and `out=` forms that take the same arguments.
#include <torch/library.h>

#include <map>

#include "aten/dispatch/foreach.h"
#include "aten/dispatch/kernel.h"

namespace systole::aten {
namespace {

using Overloads = std::multimap<std::string, c10::OperatorHandle>;

std::vector<std::string> problems;

Overloads all_overloads() {
  Overloads overloads;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findSchema(name)) overloads.emplace(name.name, *op);
  }
  return overloads;
}

std::vector<c10::TypePtr> input_types(const c10::FunctionSchema& schema) {
  std::vector<c10::TypePtr> types;
  for (const c10::Argument& argument : schema.arguments()) {
    if (!argument.is_out() && !is_implicit(argument)) types.push_back(argument.type());
  }
  return types;
}

bool is_form_of(const c10::FunctionSchema& form, const c10::FunctionSchema& functional) {
  const auto same = [](const c10::TypePtr& a, const c10::TypePtr& b) { return *a == *b; };
  return form.is_mutable() && form.returns().size() == functional.returns().size() &&
         std::ranges::equal(input_types(form), input_types(functional), same);
}

// Autograd differentiates such an op through its parts, which a kernel of ours would hide.
bool is_made_of_others(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

torch::CppFunction kernel_for(const c10::FunctionSchema& schema,
                              const lowering::Lowering& lowering) {
  using torch::CppFunction;
  const bool is_optimizer = schema.name().starts_with("aten::_fused_") && schema.returns().empty();
  if (is_optimizer)
    return CppFunction::makeFromBoxedFunctor(std::make_unique<TensorByTensor>(schema, lowering));
  return CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(schema, lowering));
}

class Registrar {
 public:
  void add(const lowering::Lowering& lowering) {
    const std::string name = lowering.name;
    if (name.starts_with("systole::")) {
      own_.def(lowering.name);
      return implement(own_,
                       c10::Dispatcher::singleton().findSchemaOrThrow(
                           name.substr(0, name.find('(')).c_str(), ""),
                       lowering);
    }
    const size_t dot = name.find('.');
    const auto op = c10::Dispatcher::singleton().findSchema(
        {"aten::" + name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)});
    if (!op) fail("this torch has no aten::", name);
    require(!is_made_of_others(*op), "aten::", name, " is a composite: lower its parts");
    require(!op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1), "aten::", name,
            " has two kernels");
    implement(aten_, *op, lowering);
    if (!op->schema().name().ends_with('_') && !op->schema().arguments().back().is_out())
      functional_.emplace_back(*op, &lowering);
  }

  // This comes last, so that an entry for a form itself takes precedence.
  void add_forms() {
    const Overloads overloads = all_overloads();
    for (const auto& [functional, lowering] : functional_) {
      const std::string& name = functional.schema().name();
      const std::string in_place =
          name.ends_with("_functional") ? name.substr(0, name.rfind('_')) + "_" : name + "_";
      for (const std::string& candidate : {name, in_place}) {
        for (auto [entry, end] = overloads.equal_range(candidate); entry != end; ++entry) {
          const c10::OperatorHandle& form = entry->second;
          if (!form.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) &&
              !is_made_of_others(form) && is_form_of(form.schema(), functional.schema())) {
            implement(aten_, form, *lowering);
          }
        }
      }
    }
  }

 private:
  static void implement(torch::Library& library, const c10::OperatorHandle& op,
                        const lowering::Lowering& lowering) {
    library.impl(c10::toString(op.operator_name()).c_str(),
                 torch::dispatch(c10::DispatchKey::PrivateUse1, kernel_for(op.schema(), lowering)));
  }

  torch::Library aten_{torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__,
                       __LINE__};
  torch::Library own_{torch::Library::FRAGMENT, "systole", std::nullopt, __FILE__, __LINE__};
  std::vector<std::pair<c10::OperatorHandle, const lowering::Lowering*>> functional_;
};

}  // namespace

void register_lowerings() {
  static auto& registrar = *new Registrar;
  for (const lowering::Lowering& lowering : lowering::all_lowerings()) {
    try {
      registrar.add(lowering);
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
  }
  registrar.add_forms();
}

const std::vector<std::string>& registration_problems() { return problems; }

}  // namespace systole::aten

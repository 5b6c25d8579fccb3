#include "aten/dispatch/plan.h"

#include <c10/core/DefaultDtype.h>

#include "aten/device/op_scope.h"
#include "base/invariant.h"

namespace systole::aten {
namespace {

using lowering::Argument;
using lowering::Tensor;

const Memos::Kind<Plan> kPlans(128 << 20, [](const Plan& plan) {
  return plan.fragment ? plan.fragment->host_bytes() : 0;
});

DType lowerable(c10::ScalarType type) {
  const std::optional<DType> dtype = compute_dtype(type);
  if (!dtype) fail("XLA has no ", type);
  return *dtype;
}

class Planner {
 public:
  explicit Planner(const Call& call)
      : call_(call),
        target_(settings().lowered_for()),
        context_(target_.facts, *target_.forms, lowerable(c10::get_default_dtype_as_scalartype())) {
  }

  Plan make() {
    const Signature& signature = call_.signature;
    if (!signature.destinations.empty()) {
      context_.destination_dtype =
          lowerable(call_.arguments[signature.destinations[0]].toTensor().scalar_type());
    }
    std::vector<Argument> arguments;
    for (const Signature::Parameter& parameter : signature.parameters) {
      const c10::IValue& value = call_.arguments[parameter.position];
      arguments.push_back(parameter.role == lowering::Role::unused ? Argument()
                          : parameter.role == lowering::Role::operand
                              ? operands(value)
                              : fixed(value, parameter.is_dtype));
    }
    const lowering::Tensors results = signature.lowering(arguments);
    const bool lists =
        signature.returns.size() == 1 && signature.returns[0] == Signature::Return::tensors;
    expect(lists ||
               results.size() == std::max(signature.returns.size(), signature.destinations.size()),
           "the lowering has ", results.size(), " results");
    for (const Tensor& result : results) plan_.outputs.push_back(output(result));
    for (const auto& [operand, value] : context_.updates) {
      if (value.numel() > 0) plan_.updates.push_back({operand, add_result(value)});
    }

    const hlo::FragmentBuilder::Built built = context_.fragment.finish(results_);
    target_.require_supported(built.fragment->function);
    plan_.fragment = built.fragment;
    for (int array : built.arrays) plan_.reads.push_back(array_sources_[array]);
    for (int scalar : built.scalars) plan_.scalars.push_back(context_.scalars[scalar]);
    plan_.is_random = std::ranges::any_of(plan_.scalars,
                                          [](const auto& scalar) { return scalar.sources[0] < 0; });
    plan_.guards = std::move(context_.guards);
    return std::move(plan_);
  }

 private:
  Argument operands(const c10::IValue& value) {
    if (!value.isList()) return value.isNone() ? Argument() : operand(value);
    lowering::Tensors list;
    for (const c10::IValue& element : value.toListRef()) list.push_back(operand(element));
    return list;
  }

  Tensor operand(const c10::IValue& value) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return {};
    const int source = static_cast<int>(operands_.size());
    Tensor tensor;
    if (value.isTensor() && on_tpu(value.toTensor())) {
      const Type type{lowerable(value.toTensor().scalar_type()), value.toTensor().sizes().vec()};
      if (type.numel() > 0) array_sources_.push_back(source);
      tensor = type.numel() > 0 ? context_.fragment.array(type) : hlo::zeros(type.dims, type.dtype);
      tensor.strides = value.toTensor().strides().vec();
    } else {
      const c10::ScalarType type =
          value.isTensor() ? value.toTensor().scalar_type() : value.toScalar().type();
      tensor = context_.scalar({lowerable(type), {source}});
      tensor.on_host = true;
      tensor.is_number =
          !value.isTensor() || value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    }
    tensor.source = source;
    return operands_.emplace_back(tensor);
  }

  static Argument fixed(const c10::IValue& value, bool is_dtype) {
    if (value.isNone()) return {};
    if (is_dtype) return lowerable(value.toScalarType());
    if (value.isInt()) return value.toInt();
    if (value.isBool()) return int64_t{value.toBool() ? 1 : 0};
    if (value.isDouble()) return value.toDouble();
    if (value.isString()) return value.toStringRef();
    if (value.isDoubleList()) return value.toDoubleVector();
    require(value.isList(), "an argument of kind ", value.tagKind(), " is not supported");
    Dims list;
    for (const c10::IValue& element : value.toListRef()) {
      list.push_back(lowering::detail::alternative<int64_t>(fixed(element, false)));
    }
    return list;
  }

  Plan::Output output(const Tensor& result) {
    if (!result.defined()) return {};
    const Signature& signature = call_.signature;
    Dims order = result.layout;
    if (order.empty())
      order = signature.lowering.pointwise ? lowering::pointwise_order(result.dims(), operands_)
                                           : range(result.rank());
    hlo::Value value = result;
    if (signature.destinations.empty()) {
      value = hlo::transpose(value, order);
    } else {
      const at::Tensor& destination =
          call_.arguments[signature.destinations[plan_.outputs.size()]].toTensor();
      const DType dtype = lowerable(destination.scalar_type());
      require(signature.lowering.pointwise ? lowering::can_cast(value.dtype(), dtype)
                                           : value.dtype() == dtype,
              "a result of ", value.dtype(), " cannot be written to a tensor of ", dtype);
      require(
          signature.resizes_destinations || destination.sizes() == c10::IntArrayRef(value.dims()),
          "the result does not have the shape of the tensor that it is written to");
      value = value.to(dtype);
    }
    return {true,
            torch_dtype(value.dtype()),
            result.dims(),
            pick(row_major_strides(pick(result.dims(), order)), inverse_permutation(order)),
            static_cast<size_t>(value.type().bytes()),
            value.numel() > 0 ? add_result(value) : -1};
  }

  int add_result(const hlo::Value& value) {
    results_.push_back(value);
    return static_cast<int>(results_.size()) - 1;
  }

  const Call& call_;
  const target::Target& target_;
  lowering::Context context_;
  lowering::Tensors operands_;
  std::vector<int> array_sources_;
  hlo::Values results_;
  Plan plan_;
};

}  // namespace

std::shared_ptr<const Plan> plan_for(const Call& call) {
  return memos().get(kPlans, call.key, [&] {
    try {
      return std::make_shared<Plan>(Planner(call).make());
    } catch (const BrokenInvariant& error) {
      return std::make_shared<Plan>(Plan{.refusal = error.what(), .is_broken = true});
    } catch (const Error& error) {
      return std::make_shared<Plan>(Plan{.refusal = error.what()});
    } catch (const std::logic_error& error) {
      return std::make_shared<Plan>(Plan{
          .refusal = concat("its arguments are out of range: ", error.what()), .is_broken = true});
    }
  });
}

}  // namespace systole::aten

#include "aten/dispatch/plan.h"

#include <ATen/Dispatch_v2.h>
#include <c10/core/DefaultDtype.h>

#include <cstring>

#include "aten/device/generator.h"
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

using Words = c10::SmallVector<int32_t, 16>;

template <class T>
void push(Words& words, T value) {
  words.resize(words.size() + sizeof value / 4);
  std::memcpy(words.end() - sizeof value / 4, &value, sizeof value);
}

// Scalar::to raises where the type cannot hold the number.
void check_range(const c10::Scalar& number, DType dtype) {
  AT_DISPATCH_V2(torch_dtype(dtype), "check_range", AT_WRAP([&] { number.to<scalar_t>(); }),
                 AT_EXPAND(AT_ALL_TYPES_AND_COMPLEX), AT_EXPAND(AT_FLOAT8_TYPES),
                 AT_EXPAND(AT_BAREBONES_UNSIGNED_TYPES), at::kBool, at::kHalf, at::kBFloat16);
}

void push(Words& words, const c10::Scalar& number, DType dtype) {
  const c10::complex<double> value =
      number.isComplex() ? number.toComplexDouble() : number.toDouble();
  if (dtype == pred) return push<int32_t>(words, value.real() != 0 || value.imag() != 0 ? 1 : 0);
  if (is_integer(dtype)) {
    const int64_t integer = number.type() == at::kUInt64 ? static_cast<int64_t>(number.toUInt64())
                            : number.isIntegral(true)    ? number.toLong()
                                                         : c10::convert<int64_t>(value.real());
    return item_size(dtype) == 8 ? push(words, integer)
                                 : push(words, static_cast<int32_t>(integer));
  }
  const auto push_part = [&](double part) {
    real_type(dtype) == f64 ? push(words, part) : push(words, static_cast<float>(part));
  };
  push_part(value.real());
  if (is_complex(dtype)) push_part(value.imag());
}

double evaluate(const lowering::HostFunction& function, const std::vector<int>& sources,
                const Call& call) {
  c10::SmallVector<double, 4> numbers;
  for (int source : sources) numbers.push_back(host_number(*call.operands[source]).toDouble());
  return function(numbers);
}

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

Words bind_scalars(const Plan& plan, const Call& call) {
  for (const lowering::Guard& guard : plan.guards) {
    TORCH_CHECK(evaluate(guard.holds, guard.sources, call) != 0, guard.message);
  }
  uint64_t random_key = 0;
  if (plan.is_random) {
    const std::optional<size_t> position = call.signature.generator_position;
    random_key = next_random_key(
        position ? call.arguments[*position].toOptional<at::Generator>() : std::nullopt,
        *call.device);
  }
  Words words;
  for (const lowering::HostScalar& scalar : plan.scalars) {
    const int source = scalar.sources[0];
    if (source < 0) {
      words.push_back(static_cast<int32_t>(
          source == lowering::HostScalar::kRandomLow ? random_key : random_key >> 32));
    } else if (scalar.function) {
      push(words, evaluate(scalar.function, scalar.sources, call), scalar.dtype);
    } else {
      const c10::Scalar number = host_number(*call.operands[source]);
      if (scalar.checked) check_range(number, scalar.dtype);
      push(words, number, scalar.dtype);
    }
  }
  return words;
}

}  // namespace systole::aten

#include "aten/dispatch/signature.h"

#include <c10/core/DefaultDtype.h>

#include <bit>

#include "aten/device/op_scope.h"

namespace systole::aten {
namespace {

using c10::TypeKind;

// Tags in a key, each of which says what follows it.
enum Tag : int64_t {
  kNone = -100,
  kList,
  kInteger,
  kReal,
  kBool,
  kComplex,
  kText,
  kUnsigned,
  kTensor,
  kHostTensor,
  kWrappedNumber
};

TypeKind kind_of(const c10::Argument& argument) {
  c10::TypePtr type = argument.real_type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind();
}

bool is_written_tensor(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite() &&
         argument.type()->kind() == TypeKind::TensorType;
}

}  // namespace

std::string_view base_name(std::string_view name) {
  name = name.substr(0, name.find('.')).substr(name.rfind(':') + 1);
  return name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
}

bool is_implicit(const c10::Argument& argument) {
  const TypeKind kind = kind_of(argument);
  return kind == TypeKind::GeneratorType || kind == TypeKind::DeviceObjType ||
         kind == TypeKind::LayoutType || kind == TypeKind::MemoryFormatType ||
         argument.name() == "pin_memory";
}

Signature::Signature(const c10::FunctionSchema& schema, const lowering::Lowering& lowering)
    : op(c10::toString(schema.operator_name())),
      lowering(lowering),
      argument_count(schema.arguments().size()) {
  for (size_t position = 0; position < argument_count; ++position) {
    const c10::Argument& argument = schema.arguments()[position];
    const TypeKind kind = kind_of(argument);
    if (kind == TypeKind::GeneratorType) generator_position = position;
    if (kind == TypeKind::DeviceObjType) device_position = position;
    if (*argument.type() == *c10::ListType::ofOptionalTensors()) indices_position = position;
    const bool in_place = position == 0 && schema.name().ends_with('_');
    if (is_written_tensor(argument) && (argument.is_out() || in_place))
      destinations.push_back(position);
    resizes_destinations = resizes_destinations || argument.is_out();
    // A lowering takes the `out`s, which come last, only if it needs them.
    const bool full = parameters.size() == lowering.roles.size();
    if (is_implicit(argument) || (full && argument.is_out() && is_written_tensor(argument)))
      continue;
    require(!full, "the lowering of ", op.name, " has no parameter for ", argument.name());
    parameters.push_back(
        {position, lowering.roles[parameters.size()], kind == TypeKind::ScalarTypeType});
  }
  require(parameters.size() == lowering.roles.size(), "the lowering of ", op.name,
          " has too many parameters");
  for (const c10::Argument& result : schema.returns()) {
    const TypeKind kind = result.type()->kind();
    returns.push_back(kind == TypeKind::TensorType ? Return::tensor
                      : kind == TypeKind::ListType ? Return::tensors
                                                   : Return::integer);
  }
}

Call::Call(const Signature& signature, c10::ArrayRef<c10::IValue> arguments)
    : signature(signature), arguments(arguments) {
  key.add(reinterpret_cast<intptr_t>(&signature),
          reinterpret_cast<intptr_t>(&settings().lowered_for()),
          c10::get_default_dtype_as_scalartype());
  for (const Signature::Parameter& parameter : signature.parameters) {
    if (parameter.role == lowering::Role::operand) add_operand(arguments[parameter.position]);
    if (parameter.role == lowering::Role::fixed) add_fixed(arguments[parameter.position]);
  }
  for (size_t position : signature.destinations) {
    const at::Tensor& destination = arguments[position].toTensor();
    add_device(destination);
    key.add(destination.scalar_type());
    if (!signature.resizes_destinations) key.add(destination.dim(), destination.sizes());
  }
  if (index_ < 0 && signature.device_position && arguments[*signature.device_position].isDevice()) {
    index_ = arguments[*signature.device_position].toDevice().index();
  }
  device = &device_at(index_);
}

void Call::add_device(const at::Tensor& tensor) {
  const c10::Device place = tensor.device();
  if (place.type() != kTpu || (index_ >= 0 && place.index() != index_)) {
    raise_mixed_devices(signature.op.name, {kTpu, index_ < 0 ? current_device_index() : index_},
                        place);
  }
  index_ = place.index();
}

void Call::add_operand(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const bool on_host = impl.is_cpu() && impl.dim() == 0;
    if (!on_host) add_device(tensor);
    key.add(!on_host ? kTensor : impl.is_wrapped_number() ? kWrappedNumber : kHostTensor);
    key.add(impl.dim() << 8 | static_cast<int64_t>(tensor.scalar_type()), impl.sizes(),
            impl.strides());
  } else if (value.isList()) {
    key.add(kList, std::ssize(value.toListRef()));
    for (const c10::IValue& element : value.toListRef()) add_operand(element);
    return;
  } else if (value.isNone() || value.isTensor()) {
    key.add(kNone);
    return;
  } else {
    key.add(value.isDouble()          ? kReal
            : value.isInt()           ? kInteger
            : value.isBool()          ? kBool
            : value.isComplexDouble() ? kComplex
                                      : kUnsigned);
  }
  operands.push_back(&value);
}

void Call::add_fixed(const c10::IValue& value) {
  if (value.isInt()) {
    key.add(kInteger, value.toInt());
  } else if (value.isBool()) {
    key.add(kBool, value.toBool());
  } else if (value.isDouble()) {
    key.add(kReal, std::bit_cast<int64_t>(value.toDouble()));
  } else if (value.isList()) {
    key.add(kList, std::ssize(value.toListRef()));
    for (const c10::IValue& element : value.toListRef()) add_fixed(element);
  } else if (value.isString()) {
    key.add(kText, value.toStringView().size(), value.toStringView());
  } else {
    // No lowering takes any other kind of fixed argument, so its value cannot matter.
    key.add(value.isNone() ? kNone : kComplex);
  }
}

c10::Scalar host_number(const c10::IValue& operand) {
  if (!operand.isTensor()) return operand.toScalar();
  const at::Tensor& tensor = operand.toTensor();
  // The dtypes of Python's numbers skip the dispatcher.
  if (tensor.scalar_type() == at::kDouble)
    return *static_cast<const double*>(tensor.const_data_ptr());
  if (tensor.scalar_type() == at::kLong)
    return *static_cast<const int64_t*>(tensor.const_data_ptr());
  return tensor.item();
}

void raise_mixed_devices(const std::string& op, c10::Device first, c10::Device second) {
  TORCH_CHECK(false,
              "Expected all tensors to be on the same device, but found at least two devices, ",
              first, " and ", second, "! (in ", op, "; move one with .to())");
}

}  // namespace systole::aten

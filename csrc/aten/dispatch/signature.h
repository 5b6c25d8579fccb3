#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "aten/device/common.h"
#include "lowering/core/lowering.h"

namespace systole::aten {

// How the arguments of one overload reach its lowering.
struct Signature {
  // Throws where the lowering's parameters do not match the schema's.
  Signature(const c10::FunctionSchema& schema, const lowering::Lowering& lowering);

  struct Parameter {
    size_t position;
    lowering::Role role;
    bool is_dtype;
  };
  enum class Return : uint8_t { tensor, tensors, integer };

  trace::Op op;
  const lowering::Lowering& lowering;
  size_t argument_count;
  std::vector<Parameter> parameters;
  // The arguments that take the results: `self` of an in-place op, or the `out`s.
  std::vector<size_t> destinations;
  bool resizes_destinations = false;
  std::vector<Return> returns;
  std::optional<size_t> device_position, generator_position, indices_position;
};

// "put" for "aten::put_" and "aten::put.out".
std::string_view base_name(std::string_view name);

// Whether lowerings never see this argument.
bool is_implicit(const c10::Argument& argument);

// One call's arguments, sorted into operands and a cache key.
struct Call {
  Call(const Signature& signature, c10::ArrayRef<c10::IValue> arguments);

  const Signature& signature;
  c10::ArrayRef<c10::IValue> arguments;
  // The tensors and numbers, with lists flattened.
  c10::SmallVector<const c10::IValue*, 8> operands;
  OpKey key;
  execute::Device* device = nullptr;

 private:
  void add_operand(const c10::IValue& value);
  void add_fixed(const c10::IValue& value);
  void add_device(const at::Tensor& tensor);
  c10::DeviceIndex index_ = -1;
};

// The value of a number or of a 0-dim CPU tensor.
c10::Scalar host_number(const c10::IValue& operand);

[[noreturn]] void raise_mixed_devices(const std::string& op, c10::Device first, c10::Device second);

}  // namespace systole::aten

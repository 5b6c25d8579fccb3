#include "aten/device/common.h"

namespace systole::aten {
namespace {

using c10::ScalarType;

// In the order of DType.
constexpr std::array kTorchDtypes{
    ScalarType::Bool,           ScalarType::Byte,         ScalarType::Char,
    ScalarType::Short,          ScalarType::Int,          ScalarType::Long,
    ScalarType::UInt16,         ScalarType::UInt32,       ScalarType::UInt64,
    ScalarType::Half,           ScalarType::BFloat16,     ScalarType::Float,
    ScalarType::Double,         ScalarType::ComplexFloat, ScalarType::ComplexDouble,
    ScalarType::Float8_e4m3fn,  ScalarType::Float8_e5m2,  ScalarType::Float8_e4m3fnuz,
    ScalarType::Float8_e5m2fnuz};

constexpr auto kComputeDtypes = [] {
  std::array<std::optional<DType>, static_cast<size_t>(ScalarType::NumOptions)> table{};
  for (size_t i = 0; i < kTorchDtypes.size(); ++i)
    table[static_cast<size_t>(kTorchDtypes[i])] = static_cast<DType>(i);
  return table;
}();

}  // namespace

c10::DeviceIndex& current_device_index() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  if (index < 0) index = current_device_index();
  execute::check_device_index(index);
  return index;
}

execute::Device& device_at(c10::DeviceIndex index) {
  return execute::Runtime::get().device(index < 0 ? current_device_index() : index);
}

std::optional<DType> compute_dtype(ScalarType type) {
  return kComputeDtypes[static_cast<size_t>(type)];
}

DType storage_dtype(ScalarType type) {
  if (const std::optional<DType> dtype = compute_dtype(type)) return *dtype;
  return unsigned_of_size(static_cast<int>(c10::elementSize(type)));
}

ScalarType torch_dtype(DType dtype) { return kTorchDtypes[static_cast<size_t>(dtype)]; }

void raise(const Error& error) {
  const ErrorKind kind = error.kind();
  TORCH_CHECK_INDEX(kind != ErrorKind::index, error.what());
  TORCH_CHECK_VALUE(kind != ErrorKind::value, error.what());
  TORCH_CHECK_NOT_IMPLEMENTED(kind != ErrorKind::not_implemented, error.what());
  TORCH_CHECK_WITH(OutOfMemoryError, kind != ErrorKind::out_of_memory, error.what());
  TORCH_CHECK_WITH(LinAlgError, kind != ErrorKind::linalg, error.what());
  TORCH_CHECK(false, error.what());
}

}  // namespace systole::aten

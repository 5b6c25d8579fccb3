// Ops that make tensors and views, or change their geometry, and compute nothing.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "aten/device/storage.h"

namespace systole::aten {
namespace {

// Remembers the shape that a storage was made for.
void note_likely_type(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const Place place(tensor);
  if (!place.whole) return;
  Type type = memory_type(tensor);
  place.allocation.likely_dtype = type.dtype;
  place.allocation.likely_dims = std::move(type.dims);
}

// In deterministic mode, the storage holds NaN or the largest integer after its first `kept_bytes`.
void mark_unwritten(const at::Tensor& tensor, size_t kept_bytes = 0) {
  const at::Context& context = at::globalContext();
  if (!context.deterministicAlgorithms() || !context.deterministicFillUninitializedMemory()) return;
  const auto first = static_cast<int64_t>((kept_bytes + tensor.itemsize() - 1) / tensor.itemsize());
  const auto count = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize()) - first;
  if (count <= 0) return;
  at::Tensor unwritten = make_tensor(tensor.storage(), tensor.dtype());
  if (first == 0 && Place(tensor).whole) {
    unwritten.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  } else {
    unwritten.unsafeGetTensorImpl()->set_sizes_and_strides(Dims{count}, Dims{1}, first);
  }
  if (compute_dtype(tensor.scalar_type())) {
    at::native::fill_empty_deterministic_(unwritten);
  } else {
    // XLA can only move this dtype. The CPU marks its own new tensors.
    unwritten.copy_(at::empty({}, tensor.options().device(at::kCPU)));
  }
}

at::Tensor new_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                      std::optional<c10::ScalarType> dtype, std::optional<c10::Device> device,
                      std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  at::detail::check_size_nonnegative(sizes);
  TORCH_CHECK(std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
              "strides must not be negative, but got ", strides);
  const c10::ScalarType type = c10::dtype_or_default(dtype);
  if (type == at::kComplexHalf) {
    TORCH_WARN_ONCE("ComplexHalf support is experimental, and its arithmetic runs on the CPU.");
  }
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type));
  at::Tensor tensor = make_tensor(device_at(device ? device->index() : c10::DeviceIndex{-1}), type,
                                  sizes, strides, bytes);
  note_likely_type(tensor);
  return tensor;
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                         std::optional<bool> pin_memory) {
  at::Tensor tensor = new_tensor(sizes, strides, dtype, device, pin_memory);
  mark_unwritten(tensor);
  return tensor;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  // This raises where the strides would overflow.
  at::detail::computeStorageNbytesContiguous(sizes, 1);
  at::Tensor tensor = new_tensor(sizes, row_major_strides(sizes.vec()), dtype, device, pin_memory);
  if (format && format != c10::MemoryFormat::Contiguous) {
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
    note_likely_type(tensor);
  }
  mark_unwritten(tensor);
  return tensor;
}

// The storage grows first, so that a tensor stays whole if that fails.
void set_geometry(const at::Tensor& self, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                  int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  const bool contiguous = strides.data() == nullptr;
  const size_t bytes =
      contiguous ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
                 : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  c10::StorageImpl& storage = *self.storage().unsafeGetStorageImpl();
  const bool grows = bytes > storage.nbytes() && c10::multiply_integers(sizes) > 0;
  if (grows) resize_storage(storage, bytes);
  const Dims dense = row_major_strides(sizes.vec());
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, contiguous ? dense : strides, offset);
  if (grows) note_likely_type(self);
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<c10::MemoryFormat> format) {
  const size_t bytes_before = self.storage().nbytes();
  if (self.sizes() != sizes) set_geometry(self, sizes, {}, self.storage_offset());
  if (format) {
    TORCH_CHECK(format != c10::MemoryFormat::Preserve, "Unsupported memory format ", *format);
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  mark_unwritten(self, bytes_before);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the schema demands it.
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  set_geometry(self, sizes, strides, offset);
  return self;
}

at::Tensor& set_nothing(at::Tensor& self) {
  return set_storage(
      self, make_tensor(device_at(self.device().index()), at::kByte, {0}, {1}, 0).storage(), 0, {0},
      {});
}

// With this, Module.to moves a parameter's data and keeps the parameter, so tied ones stay tied.
bool can_swap_data(const at::Tensor& self, const at::Tensor& other) {
  const auto plain = [](const at::Tensor& tensor) {
    return (on_tpu(tensor) || tensor.is_cpu() || tensor.is_cuda()) &&
           tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return (plain(self) && plain(other)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

at::Tensor as_strided(const at::Tensor& self, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                      std::optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(self, sizes, strides, offset);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("set_", set_nothing);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage",
         static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", as_strided);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
  // All streams share one order, so there is nothing to record.
  m.impl("record_stream", [](at::Tensor& /*self*/, c10::Stream /*stream*/) {});
}

}  // namespace
}  // namespace systole::aten

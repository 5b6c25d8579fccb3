#pragma once

#include "aten/device/common.h"
#include "aten/device/origins.h"

namespace systole::aten {

// What stands behind a storage's address. The device's lock guards its contents, which are an
// array, or bytes from the host that wait for a type, or nothing yet.
//
// Addresses are made up: the high bits number the allocation and the low bits are an offset. So
// every storage has a range of its own, and any pointer into it leads back here.
struct Allocation {
  execute::Device* device = nullptr;
  int64_t bytes = 0;
  // Row-major over the storage's bytes, and possibly longer.
  trace::ArrayPtr array;
  std::vector<std::byte> untyped;
  // Whether it is a model's running state, and if so its earlier arrays. See
  // aten/device/running_state.h.
  bool is_running_state = false;
  std::vector<trace::ArrayPtr> earlier;
  // The type to start from if a part is written first; absent for a bare storage.
  std::optional<DType> likely_dtype;
  Dims likely_dims;
  // With the padding to tiles. A placeholder in a capture takes no memory.
  int64_t reserved_bytes = 0;
  Origin* origin = nullptr;
  uint32_t number = 0;

  static Allocation& containing(const void* address);
  static int64_t offset_of(const void* address);
};

// Raises torch.OutOfMemoryError where the device has no room. Zero bytes have no Allocation. With
// the `dims` of an array that fills it, it counts for what that takes on the device.
c10::DataPtr allocate(execute::Device& device, size_t bytes, c10::IntArrayRef dims = {});

c10::Storage make_storage(execute::Device& device, size_t bytes, c10::IntArrayRef dims = {});
// It has no sizes yet.
at::Tensor make_tensor(c10::Storage storage, caffe2::TypeMeta dtype);
// A tensor on a new storage that holds nothing yet.
at::Tensor make_tensor(execute::Device& device, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides, size_t bytes);

}  // namespace systole::aten

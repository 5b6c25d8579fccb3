#pragma once

#include "aten/device/allocation.h"
#include "aten/device/op_scope.h"

// Reads and writes of tensors through their strides. Tensors here have at least one element.
namespace systole::aten {

struct Recording : execute::Recording {
  explicit Recording(execute::Device& device) : execute::Recording(device, settings().tape) {}
};

// Where a tensor lies.
struct Place {
  explicit Place(const at::Tensor& tensor);

  Allocation& allocation;
  int64_t offset;  // In elements.
  // Whether the tensor has each byte of the allocation exactly once.
  bool whole;
};

// The type of a dense tensor's elements as they lie in memory.
Type memory_type(const at::Tensor& tensor);

// The array that the tensor lies in, which its storage now gets if it had none.
const trace::ArrayPtr& array_of(Recording& recording, const at::Tensor& tensor);
// Where it lies in that array.
trace::ViewSpan view_span_of(const at::Tensor& tensor, const Place& place, const Type& stored);

// The tensor's value, in its own shape.
trace::Slot read(Recording& recording, const at::Tensor& tensor);
void write(Recording& recording, const at::Tensor& tensor, trace::Slot value);
trace::Slot cast(Recording& recording, trace::Slot value, const at::Tensor& from, DType dtype);

// Runs `op` as one op whose results may take over the memory of `donated`. Those tensors then
// raise when they are used, until they are overwritten. One that is only a part of its storage
// is left as it is.
void run_donating(const std::string& name, const std::vector<at::Tensor>& donated,
                  const std::function<std::vector<at::Tensor>()>& op);

// Says that a dimension will vary, up to `bound` if that is not 0.
void mark_dynamic(const at::Tensor& tensor, int64_t dim, int64_t bound);

// Gives a storage a new length and a new address, and keeps what fits.
void resize_storage(c10::StorageImpl& storage, size_t bytes);
void copy_bytes(void* destination, const void* source, int64_t bytes);

}  // namespace systole::aten

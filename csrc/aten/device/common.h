#pragma once

#include <ATen/core/Tensor.h>

#include "execute/runtime.h"

// Translations between PyTorch's terms and ours.
namespace systole::aten {

using execute::DeviceLock;
// A key that an op builds at each call.
using OpKey = BasicCacheKey<c10::SmallVector<int64_t, 48>>;

inline constexpr c10::DeviceType kTpu = c10::DeviceType::PrivateUse1;

inline bool on_tpu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kTpu;
}
inline c10::Device torch_device(const execute::Device& device) {
  return {kTpu, static_cast<c10::DeviceIndex>(device.index())};
}

c10::DeviceIndex& current_device_index();
// A negative index stands for the thread's current device. Fails if there is no such device.
c10::DeviceIndex resolve(c10::DeviceIndex index);
// Likewise, but this opens the plugin if need be.
execute::Device& device_at(c10::DeviceIndex index);
inline execute::Device& owner_of(const at::Tensor& tensor) {
  return device_at(tensor.device().index());
}

inline Memos& memos() { return execute::Runtime::get().memos(); }

// Nothing for a dtype that XLA cannot compute with.
std::optional<DType> compute_dtype(c10::ScalarType type);
// Such a dtype is stored and moved as bits.
DType storage_dtype(c10::ScalarType type);
c10::ScalarType torch_dtype(DType dtype);

// Throws the exception of PyTorch's that stands for `error`.
[[noreturn]] void raise(const Error& error);

template <class Function>
decltype(auto) with_torch_errors(const Function& function) {
  try {
    return function();
  } catch (const Error& error) {
    raise(error);
  }
}

}  // namespace systole::aten

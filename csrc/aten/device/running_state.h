#pragma once

#include "aten/device/storage.h"

// A model's running state, such as batch norm's statistics, is updated during forward, before any
// error of that batch can be known. So such a storage keeps its earlier arrays while the newest is
// in doubt, and goes back to them once its failure has been raised.
namespace systole::aten {

// A larger one is a cache, which has to be updated in place.
inline constexpr int64_t kMostRunningStateBytes = 256 << 10;

// Does nothing to a tensor that is not on the device, or whose storage is larger.
void mark_running_state(const at::Tensor& tensor, int64_t most_bytes = kMostRunningStateBytes);

// Call before the storage gets a new array.
void keep_running_state(const DeviceLock& lock, Allocation& allocation);
// Call before its array is used.
void recover_running_state(const DeviceLock& lock, Allocation& allocation);

}  // namespace systole::aten

#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "aten/device/common.h"

// PJRT stages transfers itself, so pinned memory is ordinary memory that is known to be "pinned".
// What that gains is that a copy may go on using it after its call has returned.
namespace systole::aten {

at::HostAllocator& pinned_allocator();

// Null unless the address is pinned. The memory stays for as long as this does, even if its storage
// is freed or resized.
std::shared_ptr<const void> pinned_block(const void* address);

// Waits for the copies on all devices that write to the tensor, or with `will_write`, that use it.
void finish_copies_of(const at::Tensor& host, bool will_write);

}  // namespace systole::aten

#pragma once

#include <ATen/core/ivalue.h>

#include <span>

namespace systole::aten {

// Rewrites the list of indices at `position` for `index` and `index_put_`: indices on the CPU move
// to the device, and masks become coordinates. A lone mask that takes one value stays a mask, since
// that needs no count.
void prepare_indices(std::span<c10::IValue> arguments, size_t position);

}  // namespace systole::aten

#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// The values and their i32 indices, stably sorted as PyTorch sorts: NaN is greater than any number.
Values sort_with_indices(const Value& x, int64_t dim, bool descending = false);

}  // namespace systole::lowering

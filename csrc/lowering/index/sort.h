#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// The values and their i32 indices, stably sorted as PyTorch sorts: NaN is greater than any number.
Values sort_with_indices(const Value& x, int64_t dim, bool descending = false);

// For each of `values` [batch..., m], how many of the sorted `boundaries` [batch..., n] come before
// the first for which `stops(boundary, value)` holds. The result is i32.
Value search_sorted(const Value& boundaries, const Value& values, const Combiner& stops);

}  // namespace systole::lowering

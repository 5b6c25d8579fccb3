#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// Up to this many candidates, comparing an element with all of them beats looking one up.
int64_t most_to_compare();

// For each of `values` [batch..., m], how many of the sorted `boundaries` [batch..., n] come before
// the first for which `stops(boundary, value)` holds. The result is i32.
Value search_sorted(const Value& boundaries, const Value& values, const Combiner& stops);

}  // namespace systole::lowering

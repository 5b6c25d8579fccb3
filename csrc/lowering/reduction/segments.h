#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// For each of `size` positions, the last segment that starts at or before it, or -1, as i32.
// `starts` is [batch..., segments]; the result raises unless they rise and lie in [0, size].
Value segment_ids(const Value& starts, int64_t size);

}  // namespace systole::lowering

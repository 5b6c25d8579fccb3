#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// ATen's values for a loss's `reduction`.
inline constexpr int64_t kNoReduction = 0, kMean = 1, kSum = 2;

Value reduce_loss(const Value& losses, int64_t reduction);
// The gradient of each loss, given that of their reduction.
Value spread_gradient(const Value& grad, const Value& losses, int64_t reduction);

}  // namespace systole::lowering

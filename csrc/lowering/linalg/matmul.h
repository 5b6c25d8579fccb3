#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// `dot_general` for every dtype. Narrow floats accumulate in float32, which the result is left in.
Value contract(const Value& a, const Value& b, const Contraction& contraction);
// [batch..., n, k] x [batch..., k, m]
Value matmul(const Value& a, const Value& b);

}  // namespace systole::lowering

#pragma once

#include "hlo/ir.h"

namespace systole::target::tpu {

// A float64 scalar reaches a program as its IEEE bits in an i64. A TPU keeps a float64 as a pair of
// float32s, so this computes the number that the bits stand for, in place of the bitcast.
hlo::Function with_computed_float64_scalars(const hlo::Function& function);

}  // namespace systole::target::tpu

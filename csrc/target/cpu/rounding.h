#pragma once

#include "hlo/ir.h"

namespace systole::target::cpu {

// XLA rounds to bfloat16 with a routine of at most eight lanes, which holds the whole loop around
// it to that width. Written in integers, the rounding leaves the loop free to use sixteen.
hlo::Function with_wide_rounding(const hlo::Function& function);

}  // namespace systole::target::cpu

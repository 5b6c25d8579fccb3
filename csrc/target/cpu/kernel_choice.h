#pragma once

#include "hlo/ir.h"

// The CPU plugin has fast code for few shapes of some instructions. These passes put calls of our
// kernels in their place.
namespace systole::target::cpu {

// For the reductions that are hinted as kStages. It comes before the passes that watch fusion.
hlo::Function with_reduction_kernels(const hlo::Function& function);
// For the rest. It comes after the passes that look for products.
hlo::Function with_kernels(const hlo::Function& function);

}  // namespace systole::target::cpu

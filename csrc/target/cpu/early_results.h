#pragma once

#include "hlo/ir.h"

namespace systole::target::cpu {

// The CPU plugin may put off the results that nothing else needs, such as the weights' gradients,
// until the end of a program, and keep all that they are made from. This has a large product wait
// for the results that come before it.
hlo::Function with_early_results(const hlo::Function& function);

}  // namespace systole::target::cpu

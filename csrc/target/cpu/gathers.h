#pragma once

#include "hlo/ir.h"

namespace systole::target::cpu {

// Large gathers take rows of a table that is in memory, which is the form that XLA runs well.
hlo::Function with_row_gathers(const hlo::Function& function);

}  // namespace systole::target::cpu

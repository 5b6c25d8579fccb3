#pragma once

#include "hlo/ir.h"

namespace systole::hlo {

// XLA fuses a cheap instruction into each of its users, and theirs in turn, without limit. This
// puts a barrier where that would copy a long formula many times, make one loop very long, or keep
// many large arrays alive that the program's own order has finished with. Compile time is then
// linear in a program's size. It leaves the bodies of loops alone, which are compiled only once.
Function with_fusion_limits(const Function& function);

}  // namespace systole::hlo

#pragma once

#include "hlo/ir.h"

namespace systole::target::cpu {

// XLA's limit on the bytes that one round of a small loop reads and writes.
inline constexpr int64_t kSmallLoopBytes = 1024;

// The plugin compiles a loop that touches few bytes as one function, which is many times faster.
// But it cannot compile a barrier there. So this drops each barrier in a loop that is small enough.
hlo::Function without_barriers_in_small_loops(const hlo::Function& function);

}  // namespace systole::target::cpu

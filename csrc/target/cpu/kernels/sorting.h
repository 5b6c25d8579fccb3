#pragma once

#include "target/cpu/kernels/axes.h"

// Both write i32 places, for each row of their operand.
namespace systole::target::cpu {

// Those that sort it, stably. The numbers: the size of a key, which is i32 or i64; how many rows;
// their length.
void order_rows(const pjrt::ffi::Call& call, NumberReader in);

// Those of its k largest f32, as `top_k` has them. The numbers: how many rows; their length; k.
void find_top(const pjrt::ffi::Call& call, NumberReader in);

}  // namespace systole::target::cpu

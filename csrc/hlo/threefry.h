#pragma once

#include <array>

#include "hlo/builder.h"

namespace systole::hlo {

// Threefry-2x32 with 20 rounds (Salmon et al., 2011), of u32. Unlike Philox, it needs no 64-bit
// multiply.
std::array<Value, 2> threefry(const std::array<Value, 2>& key, Value a, Value b);

// Random numbers below this are as fine as a mask needs.
inline constexpr int64_t kMaskRange = 1 << 16;

// Four consecutive rows share one Threefry of `row / 4` and `place`, and get a quarter of it each.
// `place` must not change from row to row. All are u32.
Value mask_bits(const std::array<Value, 2>& key, const Value& row, const Value& place);

// Puts formulas in place of those. That comes after padding, where a quarter of the rows would be
// one more size that varies.
Function with_mask_formulas(const Function& function);

}  // namespace systole::hlo

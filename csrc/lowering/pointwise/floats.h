#pragma once

#include "lowering/core/tensor.h"

// How floating-point numbers are represented.
namespace systole::lowering {

// With the leading one.
int significand_bits(DType dtype);
double largest_finite(DType dtype);
double smallest_normal(DType dtype);

// x * 2^exponent, exactly. `x` is f32 or f64, and `exponent` holds whole numbers of any dtype.
Value ldexp(const Value& x, const Value& exponent);
Value copysign(const Value& size, const Value& sign);
Value next_after(const Value& from, const Value& towards);

}  // namespace systole::lowering

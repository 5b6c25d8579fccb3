#pragma once

#include "hlo/ir.h"

namespace systole::hlo {

// The same function, in a form whose floating-point arithmetic a compiler cannot rearrange.
//
// XLA treats floats as real numbers: it turns a / b / c into a / (b * c), log(exp(x)) into x, and a
// product with a mask into a select. LLVM skips the rounding of a product that is added to
// something, so a product that two loops compute has two values. Each such rewrite has to see what
// made an operand. So that operand is hidden, by subtracting a zero that the compiler cannot know
// to be one. This changes no number, not even -0, and unlike a barrier it does not end a fusion.
Function as_written(const Function& function);

}  // namespace systole::hlo

#pragma once

#include "hlo/ir.h"

namespace systole::target::cpu {

// The plugin multiplies bfloat16 and int8 as they are only with a left operand in row-major order.
// It checks that before it moves transposes into the product, and then fails at the launch. So this
// keeps transposes from reaching such a product from the left.
hlo::Function with_safe_narrow_products(const hlo::Function& function);

}  // namespace systole::target::cpu

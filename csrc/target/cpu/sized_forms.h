#pragma once

#include "hlo/builder.h"

// Instructions whose best form on the CPU plugin depends on their sizes. A lowering only leaves a
// hint, so that its fragment has the same structure at every size and can be padded. The form is
// chosen when a program is printed.
namespace systole::target::cpu {

using namespace hlo;

// These two take the result of the instruction that was just appended, and return it.
// A `reduce` of one array, which may be done in stages that vectorise.
Value hint_stages(const Value& reduction);
// A `dot_general` of two matrices, of which the left is stored transposed.
Value hint_transposed_left(const Value& product);
// `x`, computed in one flat loop if its last dimension is too short to vectorise.
Value hint_one_loop(const Value& x);

// The same function, with each hinted instruction in the form that suits its sizes.
Function with_sized_forms(const Function& function);

}  // namespace systole::target::cpu

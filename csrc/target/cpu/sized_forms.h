#pragma once

#include "hlo/ir.h"

// Instructions whose best form on the CPU plugin depends on their sizes. A lowering only leaves a
// hint, so that its fragment has the same structure at every size and can be padded. The form is
// chosen when a program is printed.
namespace systole::target::cpu {

using namespace hlo;

// On a `reduce` of one array, which may be done in stages that vectorise.
inline const Hint kStages = define_hint("staged_reduce");
// On a `dot_general` of two matrices, of which the left is stored transposed.
inline const Hint kTransposedLeft = define_hint("dot_of_transposed");
// On a copy, whose operand gets one flat loop if its last dimension is too short to vectorise.
inline const Hint kOneLoop = define_hint("one_loop");

// The same function, with each hinted instruction in the form that suits its sizes.
Function with_sized_forms(const Function& function);

}  // namespace systole::target::cpu

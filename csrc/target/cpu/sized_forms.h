#pragma once

#include "hlo/movement.h"

// Instructions whose best form on the CPU plugin depends on their sizes. A lowering only leaves a
// hint, so that its fragment has the same structure at every size and can be padded. The form is
// chosen when a program is printed.
namespace systole::target::cpu {

using namespace hlo;

// On a `reduce` of one array, which may be done in stages that vectorise.
inline const Hint kStages = define_hint("staged_reduce");
// On a copy, whose operand gets one flat loop if its last dimension is too short to vectorise.
inline const Hint kOneLoop = define_hint("one_loop");

// A smaller array gains more from fusing with its neighbours.
inline constexpr int64_t kLeastStagedElements = 4096;

// One stage of a reduction: pieces of `x` along one of `dims` are laid on top of each other, which
// vectorises. Undefined if none is long enough.
Value folded_once(const Value& x, const Value& initial, const Dims& dims, const Combiner& combine,
                  int64_t most_pieces);

// The same function, with each hinted instruction in the form that suits its sizes.
Function with_sized_forms(const Function& function);

}  // namespace systole::target::cpu

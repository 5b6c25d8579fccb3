#pragma once

#include "hlo/reduction.h"

// Instructions whose best form on the CPU plugin depends on their sizes. The form is chosen when a
// program is printed, so that a fragment has the same structure at every size.
namespace systole::hlo {

// `reduce`, of one array.
inline constexpr std::string_view kStagedReduce = "staged_reduce";
// `dot_general` of two matrices, of which the left is stored transposed.
inline constexpr std::string_view kDotOfTransposed = "dot_of_transposed";
// Its operand, computed in one flat loop if its last dimension is too short to vectorise.
inline constexpr std::string_view kOneLoop = "one_loop";

// `x` is computed once, into memory, and not again inside each op that uses it.
Value barrier(const Value& x);

Function with_cpu_forms(const Function& function);

}  // namespace systole::hlo

#pragma once

#include "base/serial.h"

namespace systole::trace {

// A device's launches run in the order of these.
using LaunchId = Serial<struct LaunchTag>;
// The number by which explain(), the profiler and dumps know a program.
using ProgramId = Serial<struct ProgramTag>;
using TapeId = Serial<struct TapeTag>;
// Shared by the arrays that one tensor holds in turn, as it is updated in place.
using TensorId = Serial<struct TensorTag>;
// One call of an op on lists of tensors, such as a `_foreach` op.
using ListCallId = Serial<struct ListCallTag>;
// A thread of the user's.
using ThreadId = Serial<struct ThreadTag>;
inline constexpr ThreadId kAnyThread{};
// A line of the user's source. Only preflight gives these out.
using LineId = Serial<struct LineTag>;

}  // namespace systole::trace

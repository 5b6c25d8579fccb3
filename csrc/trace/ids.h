#pragma once

#include <compare>
#include <cstdint>
#include <ostream>

namespace systole::trace {

// An id that is given out in order, from 1; 0 stands for none. Each `Tag` makes a type of its own.
template <class Tag>
struct Serial {
  explicit operator bool() const { return value != 0; }
  Serial& operator++() {
    ++value;
    return *this;
  }
  auto operator<=>(const Serial&) const = default;
  friend std::ostream& operator<<(std::ostream& out, Serial id) { return out << id.value; }

  int64_t value = 0;
};

// A device's launches run in the order of these.
using LaunchId = Serial<struct LaunchTag>;
// A device's cuts and transfers take their turns in the order of these.
using JobId = Serial<struct JobTag>;
// One backward pass or optimizer's step.
using StepId = Serial<struct StepTag>;
// The number by which explain(), the profiler and dumps know a program.
using ProgramId = Serial<struct ProgramTag>;
using TapeId = Serial<struct TapeTag>;
// Shared by the arrays that one tensor holds in turn, as it is updated in place.
using TensorId = Serial<struct TensorTag>;
// One call of an op, with those that it is made of.
using CallId = Serial<struct CallTag>;
// One call of an op on lists of tensors, such as a `_foreach` op.
using ListCallId = Serial<struct ListCallTag>;
// A thread of the user's.
using ThreadId = Serial<struct ThreadTag>;
inline constexpr ThreadId kAnyThread{};
// A line of the user's source. Only preflight, which asks for every op's, gives these out.
using LineId = Serial<struct LineTag>;
// A hash of a node and of those before it on its tape, by which its line is found (trace/lines.h).
// Zero stands for none.
using History = uint64_t;

}  // namespace systole::trace

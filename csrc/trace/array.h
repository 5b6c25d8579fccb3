#pragma once

#include "hlo/fragment.h"
#include "padding/axis.h"
#include "pjrt/handles.h"
#include "trace/verdict.h"

namespace systole::graph {

// A value on a tape: n for the n-th result of its nodes, ~n for its n-th input.
using Slot = int32_t;

// In a rehearsal, the number of the user's line whose op this thread is recording.
inline thread_local int32_t current_site = 0;

// A size that is known to vary, with the user's bound or 0, and the product of the sizes before it.
struct Mark {
  int64_t size, bound, outer;
};

// An immutable array on a device. Its device's lock guards all but `type`.
struct Array {
  explicit Array(hlo::TypePtr type) : type(std::move(type)) {}

  // Of its buffer.
  const Type& stored() const { return held ? held->stored : *type; }

  hlo::TypePtr type;
  // How it lies in its buffer now, and how it will once the tapes that are cut have been launched.
  padding::LayoutPtr held, layout;
  std::vector<Mark> marks;
  // Once set, it passes to the array that is written over this one.
  uint64_t origin = 0;
  // Empty until the program that makes it is launched, and for good if that fails.
  pjrt::Buffer buffer;
  bool was_donated = false;
  VerdictPtr verdict;
  // The number of the launch that makes it; 0 if it was copied here.
  uint64_t launch = 0;
  // Where the last tape to use it has it.
  uint64_t tape = 0;
  Slot slot = 0;
  int32_t site = current_site;
};
using ArrayPtr = std::shared_ptr<Array>;

}  // namespace systole::graph

#pragma once

#include "hlo/fragment.h"
#include "padding/axis.h"
#include "pjrt/handles.h"
#include "trace/error_state.h"

namespace systole::trace {

// A value on a tape: n for the n-th result of its nodes, ~n for its n-th input.
using Slot = int32_t;

// What `mark_dynamic` says of a size.
struct SizeMark {
  int64_t size;
  // The user's, or 0.
  int64_t bound;
  // The product of the sizes before it.
  int64_t outer;
};

// An array on a device. Its elements never change, but it moves from a tape to a launch to a
// buffer. Its device's lock guards all but `type`.
struct Array {
  explicit Array(hlo::TypePtr type) : type(std::move(type)) {}

  // Of its buffer.
  const Type& stored() const { return held ? held->stored : *type; }
  // Whether the tape that makes it has yet to be launched or given up.
  bool is_pending() const { return !buffer && !errors; }

  hlo::TypePtr type;

  // The last tape to use it, and its place there.
  TapeId tape;
  Slot slot = 0;

  // How it is padded in its buffer now, and how it will be once the tapes that are cut have been
  // launched. Null for no padding.
  padding::LayoutPtr held, layout;
  std::vector<SizeMark> marks;
  // Set once a family has seen it, which can then tell a model's weights from one step to the next.
  TensorId tensor;

  // The launch that makes it; none if it was copied here.
  LaunchId launch;
  // Empty until that launch, and for good if it fails.
  pjrt::Buffer buffer;
  bool was_donated = false;
  // Null if it depends on no check.
  ErrorStatePtr errors;
};
using ArrayPtr = std::shared_ptr<Array>;

}  // namespace systole::trace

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

// A copy to a device that was still under way when its call returned.
struct Arrival {
  pjrt::CompletionPtr done;
  ThreadId thread;
  // Set once it is seen to have failed.
  ErrorStatePtr errors = nullptr;
};

// An array on a device. Its elements never change, but it moves from a tape to a launch to a
// buffer. Its device's lock guards all but `type`.
struct Array {
  explicit Array(hlo::TypePtr type) : type(std::move(type)) {}

  // Of its buffer.
  const Type& stored() const { return held ? held->stored : *type; }
  bool is_on_open_tape() const { return is_computed && !job; }

  hlo::TypePtr type;
  // Whether a tape makes it, and not a copy.
  bool is_computed = false;

  // The last tape to use it, and its place there.
  TapeId tape;
  Slot slot = 0;
  // How many of the references to it are those of work that has been cut. That work comes before
  // any later tape, which can therefore take over the buffer in spite of them.
  int queued_references = 0;

  // How it is padded in its buffer now, and how it will be once the tapes that are cut have been
  // launched. Null for no padding.
  padding::LayoutPtr held, layout;
  std::vector<SizeMark> marks;
  // The elements of a recent upload, to be padded on the host if the need arises.
  std::shared_ptr<const std::vector<std::byte>> host_copy;
  // Set once a family has seen it, which can then tell a model's weights from one step to the next.
  TensorId tensor;
  // `layout` and `tensor` as the last `spmd_safe` region left them, and so alike on all ranks.
  padding::LayoutPtr shared_layout;
  TensorId shared_tensor;
  // The optimizer's step that saved it, or that wrote it over a saved array.
  StepId step;

  // What gives it its buffer: the job, and then that job's launch or copy.
  JobId job;
  LaunchId launch;
  std::shared_ptr<Arrival> arrival;
  // Null until then, and for good if that fails.
  pjrt::BufferPtr buffer;
  bool was_donated = false;
  // Null if it depends on no check.
  ErrorStatePtr errors;
};
using ArrayPtr = std::shared_ptr<Array>;

// The references of tensors, savepoints and open tapes. Unlike `use_count`, this does not depend on
// how far the device has got.
inline int64_t holders_of(const ArrayPtr& array) {
  return array.use_count() - array->queued_references;
}

// A reference of work that has been cut. It is made and destroyed under the device's lock.
class QueuedArray {
 public:
  explicit QueuedArray(ArrayPtr array) : array_(std::move(array)) { ++array_->queued_references; }
  QueuedArray(const QueuedArray& other) : QueuedArray(other.array_) {}
  QueuedArray& operator=(const QueuedArray&) = delete;
  ~QueuedArray() { --array_->queued_references; }

  const ArrayPtr& get() const { return array_; }
  Array* operator->() const { return array_.get(); }

 private:
  ArrayPtr array_;
};

}  // namespace systole::trace

#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// How to read and write a strided view of a storage that holds a row-major array of type `stored`.
//
// The view's offset is no part of this: it becomes scalars of the fragment, so that one program
// serves every row. It only picks the form. In order of preference, the view is a box in the
// stored shape, a box in some other shape, a nest of slices of the flat array, or a gather.
class View {
 public:
  View(Type stored, DType dtype, Dims sizes, const Dims& strides);

  // Returns the form for this offset, and appends the words of its scalars.
  size_t locate(int64_t offset, std::vector<int32_t>& words) const;
  // stored -> view
  FragmentBuilder::Built reader(size_t form) const;
  // (stored, view) -> stored. Through a view of another dtype, the result is raw bits.
  FragmentBuilder::Built writer(size_t form) const;

 private:
  struct Axis {
    int64_t size, stride;
  };
  struct Box {
    Dims extents, strides, sizes;
  };

  void add_box(const std::vector<Axis>& axes, Dims strides);
  Values starts(FragmentBuilder& builder, const Box& box) const;
  Value positions(const Value& offset) const;
  Value read_nest(Value window) const;
  Value write_nest(const Value& window, const Value& update, size_t depth) const;
  int64_t span(size_t depth) const;
  Value to_units(const Value& stored) const;
  Value to_view(const Value& elements) const;
  Value from_view(const Value& view) const;

  Type stored_, view_;
  // What the storage is addressed in: its own elements, or unsigned integers if dtypes differ.
  Type units_;
  int64_t units_per_element_ = 1;
  DType index_dtype_ = i32;
  // The view's dimensions that move through memory, outermost first.
  Dims order_;
  std::vector<Axis> merged_;
  std::vector<Box> boxes_;
  bool nested_ = true;
};

}  // namespace systole::lowering

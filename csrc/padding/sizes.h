#pragma once

#include "hlo/fragment.h"
#include "hlo/movement.h"
#include "padding/axis.h"

namespace systole::padding {

using hlo::Value;
using hlo::Values;

struct Number {
  int64_t value;
  bool varies = false;
};

Number length_of(const Axis& axis);

// Formulas on padded arrays. Each number that varies becomes a new scalar of the fragment that is
// being built, so that its text does not depend on which of them happen to be equal.
class Sizes {
 public:
  Value of(Number number, DType dtype = i32);
  // A scalar of any dtype, from its bits.
  Value operand(int64_t bits, DType dtype);

  // Vectors over an axis's places: whether each is in use, and which element it holds.
  Value in_use(const Axis& axis);
  Value index(const Axis& axis);
  // With `fill` in the padding of `dims`.
  Value masked(const Value& x, const Axes& axes, const Dims& dims, const hlo::Operand& fill);
  // The same elements in row-major order, in another layout and perhaps another shape.
  Value rearranged(const Value& x, const Axes& from, const Axes& to);
  // Likewise in the same shape, one dimension at a time.
  Value converted(Value x, Axes from, const Axes& to);

  std::vector<hlo::ScalarSlot> slots;
  std::vector<int32_t> words;

 private:
  Value place(const Axis& axis, Value index);
};

// `length` places along `dim` from `start` on. Those outside `x` are undefined. A start that is
// a value lies between `-before` and `x.size(dim) + after - length`.
Value padded_slice(const Value& x, int64_t dim, int64_t start, int64_t length);
Value padded_slice(const Value& x, int64_t dim, const Value& start, int64_t length, int64_t before,
                   int64_t after);
// `vector`, repeated along all the other dimensions.
Value along(const Value& vector, const Dims& dims, int64_t dim);
// With the padding of `dims` at their ends.
Axes contiguous(Axes axes, const Dims& dims);

}  // namespace systole::padding

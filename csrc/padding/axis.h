#pragma once

#include <memory>

#include "base/type.h"

// How a dimension whose size varies lies in a buffer of fixed size.
namespace systole::padding {

// `size` places that are in use, at the start of `bound`. What the others hold is undefined.
struct Factor {
  int64_t size, bound;
  bool varies = false;
  // Whether the bound is the user's.
  bool given = false;

  bool operator==(const Factor&) const = default;
};

// One dimension, as a product with the outermost factor first. [8, 37] in a buffer of [8, 48]
// flattens to an axis of two factors, so that a reshape moves nothing.
using Axis = std::vector<Factor>;
using Axes = std::vector<Axis>;

Axis exact(int64_t size);
int64_t size_of(const Axis& axis);
int64_t bound_of(const Axis& axis);
bool varies(const Axis& axis);
// Whether the elements in use are adjacent, with all the padding after them.
bool is_contiguous(const Axis& axis);
Axis flattened(const Axes& axes);
Dims bounds_of(const Axes& axes);

// How a whole array is padded. A null LayoutPtr stands for an array with no padding.
struct Layout {
  Layout(DType dtype, Axes axes) : stored{dtype, bounds_of(axes)}, axes(std::move(axes)) {}

  Type stored;
  Axes axes;
};
using LayoutPtr = std::shared_ptr<const Layout>;

// Whether both put each element of an array of `type` in the same place of the same buffer.
bool are_alike(const Type& type, const LayoutPtr& a, const LayoutPtr& b);

// Copy the elements on the host, and leave the padding as it is.
void pad(const Layout& layout, const std::byte* dense, std::byte* padded);
void unpad(const Layout& layout, const std::byte* padded, std::byte* dense);

}  // namespace systole::padding

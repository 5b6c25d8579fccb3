#include "target/cpu/copies.h"

#include "target/cpu/kernel_calls.h"
#include "target/cpu/kernels/moving.h"

namespace systole::target::cpu {

bool is_worth_copying(const Strided& view) {
  constexpr int64_t kLeastElements = 32 << 10, kLeastSide = 16;
  const Axes axes = view.all_axes();
  const int size = item_size(view.base.dtype());
  const auto is_adjacent = [](const Axis& axis) {
    return axis.stride == 1 && axis.size >= kLeastSide;
  };
  return (size == 2 || size == 4) && size_of(axes) >= kLeastElements && axes.back().stride != 1 &&
         axes.back().size >= kLeastSide && std::ranges::any_of(axes, is_adjacent) &&
         std::ranges::count(axes, 0, &Axis::stride) == 0;
}

hlo::Value copy_by_kernel(const Strided& view, Dims low, Dims high) {
  const Dims inner = view.sizes();
  low.resize(inner.size());
  high.resize(inner.size());
  Dims sizes = inner;
  for (size_t dim = 0; dim < sizes.size(); ++dim) sizes[dim] += low[dim] + high[dim];
  const Dims strides = row_major_strides(sizes);
  Copy copy{item_size(view.base.dtype()), view.offset, 0, {}, {}, {}};
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    const int64_t stride = strides[dim];
    const Axis repeats{product(pick(sizes, range(dim))), sizes[dim] * stride};
    if (low[dim] > 0) copy.gaps.push_back({0, low[dim] * stride, repeats});
    if (high[dim] > 0)
      copy.gaps.push_back({(low[dim] + inner[dim]) * stride, high[dim] * stride, repeats});
    copy.to_offset += low[dim] * stride;
    for (int64_t step = inner[dim] * stride; const Axis& axis : view.dims[dim]) {
      step /= axis.size;
      if (!copy.to.empty() && copy.to.back().stride == axis.size * step &&
          copy.from.back().stride == axis.size * axis.stride) {
        copy.from.back() = {copy.from.back().size * axis.size, axis.stride};
        copy.to.back() = {copy.from.back().size, step};
      } else {
        copy.from.push_back(axis);
        copy.to.push_back({axis.size, step});
      }
    }
  }
  if (copy.to.empty() || copy.to.back().stride != 1) {
    copy.from.push_back({1, 0});
    copy.to.push_back({1, 1});
  }
  return call_kernel(Kernel::copy, {view.base}, {view.base.dtype(), sizes}, copy.numbers());
}

}  // namespace systole::target::cpu

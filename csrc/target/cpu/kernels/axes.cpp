#include "target/cpu/kernels/axes.h"

#include <ranges>

namespace systole::target::cpu {

int64_t size_of(const Axes& axes) {
  int64_t size = 1;
  for (const Axis& axis : axes) size *= axis.size;
  return size;
}

Axes merged(const Axes& axes) {
  Axes fewest;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (!fewest.empty() && fewest.back().stride == axis.size * axis.stride) {
      fewest.back() = {fewest.back().size * axis.size, axis.stride};
    } else {
      fewest.push_back(axis);
    }
  }
  return fewest;
}

bool is_adjacent(const Axes& merged) {
  return merged.empty() || (merged.size() == 1 && merged[0].stride == 1);
}

int64_t offset_at(std::span<const Axis> axes, int64_t index) {
  int64_t offset = 0;
  for (const Axis& axis : axes | std::views::reverse) {
    offset += index % axis.size * axis.stride;
    index /= axis.size;
  }
  return offset;
}

const int64_t* list_offsets(const Axes& axes, int64_t first, int64_t count, int64_t* offsets) {
  const Axis last = axes.empty() ? Axis{1, 0} : axes.back();
  for (int64_t i = 0; i < count;) {
    int64_t offset = offset_at(axes, first + i);
    const int64_t end = std::min(count, i + last.size - (first + i) % last.size);
    for (; i < end; ++i, offset += last.stride) offsets[i] = offset;
  }
  return offsets;
}

void append(const Axes& axes, Dims& numbers) {
  numbers.push_back(std::ssize(axes));
  for (const Axis& axis : axes) numbers.insert(numbers.end(), {axis.size, axis.stride});
}

int64_t NumberReader::number() {
  const int64_t first = rest_.front();
  rest_ = rest_.subspan(1);
  return first;
}

Axes NumberReader::axes() {
  Axes all(number());
  for (Axis& axis : all) axis = {number(), number()};
  return all;
}

void share_out(const pjrt::ffi::Workers& workers, int64_t count, int64_t elements_each,
               const std::function<void(int64_t first, int64_t end)>& run) {
  constexpr int64_t kLeastElements = 64 << 10, kRunsPerThread = 4;
  if (count == 0) return;
  const int64_t runs = std::clamp<int64_t>(count * elements_each / kLeastElements, 1,
                                           std::min(count, kRunsPerThread * workers.threads));
  workers.run(runs, [&](int64_t i) { run(count * i / runs, count * (i + 1) / runs); });
}

}  // namespace systole::target::cpu

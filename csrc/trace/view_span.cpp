#include "trace/view_span.h"

#include <algorithm>

namespace systole::trace {
namespace {

constexpr int64_t kMostRanges = 1 << 20;

}  // namespace

ByteRanges ByteRanges::within(const ViewSpan& view) {
  const ViewShape& shape = *view.shape;
  Dims order = range(std::ssize(shape.sizes));
  std::ranges::sort(order, {}, [&](int64_t dim) { return shape.strides[dim]; });
  // The innermost dimensions make one run of elements, which the others repeat.
  int64_t run = 1;
  Dims starts{view.offset};
  for (int64_t dim : order) {
    const int64_t size = shape.sizes[dim], stride = shape.strides[dim], count = std::ssize(starts);
    if (stride <= run) {
      run += (size - 1) * stride;
      continue;
    }
    if (size > kMostRanges / count) return {};
    for (int64_t i = count; i < size * count; ++i) starts.push_back(starts[i - count] + stride);
  }
  ByteRanges result;
  for (int64_t start : starts)
    result.ranges_.emplace_back(start * shape.item_bytes, (start + run) * shape.item_bytes);
  result.normalize();
  return result;
}

ByteRanges ByteRanges::covering(const ViewSpan& view) {
  if (ByteRanges exact = within(view); !exact.empty()) return exact;
  const ViewShape& shape = *view.shape;
  int64_t last = view.offset;
  for (size_t dim = 0; dim < shape.sizes.size(); ++dim)
    last += (shape.sizes[dim] - 1) * shape.strides[dim];
  return {view.offset * shape.item_bytes, (last + 1) * shape.item_bytes};
}

ByteRanges ByteRanges::without(const ByteRanges& other) const {
  ByteRanges result;
  auto first_hole = other.ranges_.begin();
  for (auto [begin, end] : ranges_) {
    while (first_hole != other.ranges_.end() && first_hole->second <= begin) ++first_hole;
    for (auto hole = first_hole; hole != other.ranges_.end() && hole->first < end; ++hole) {
      if (hole->first > begin) result.ranges_.emplace_back(begin, hole->first);
      begin = hole->second;
    }
    if (begin < end) result.ranges_.emplace_back(begin, end);
  }
  return result;
}

void ByteRanges::add(const ByteRanges& other) {
  ranges_.insert(ranges_.end(), other.ranges_.begin(), other.ranges_.end());
  normalize();
}

void ByteRanges::normalize() {
  std::ranges::sort(ranges_);
  std::vector<std::pair<int64_t, int64_t>> apart;
  for (const auto& [begin, end] : ranges_) {
    if (apart.empty() || begin > apart.back().second) apart.emplace_back(begin, end);
    apart.back().second = std::max(apart.back().second, end);
  }
  ranges_ = std::move(apart);
}

}  // namespace systole::trace

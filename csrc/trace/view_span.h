#pragma once

#include <memory>

#include "base/type.h"

// Which bytes of an array a view covers, so that a failure can be confined to them.
namespace systole::trace {

// A view's shape. The strides are in elements.
struct ViewShape {
  Dims sizes, strides;
  int64_t item_bytes, array_bytes;
};

struct ViewSpan {
  explicit operator bool() const { return shape != nullptr; }

  std::shared_ptr<const ViewShape> shape;
  int64_t offset = 0;  // In elements.
  bool is_written = false;
};

class ByteRanges {
 public:
  ByteRanges() = default;
  ByteRanges(int64_t begin, int64_t end) : ranges_{{begin, end}} {}

  // Both are exact, unless the view has very many gaps. Then the first has all the bytes from its
  // start to its end, and the second has none.
  static ByteRanges covering(const ViewSpan& view);
  static ByteRanges within(const ViewSpan& view);

  bool empty() const { return ranges_.empty(); }
  bool overlaps(const ByteRanges& other) const { return without(other).ranges_ != ranges_; }
  ByteRanges without(const ByteRanges& other) const;
  void add(const ByteRanges& other);

 private:
  void normalize();

  // Sorted and apart.
  std::vector<std::pair<int64_t, int64_t>> ranges_;
};

}  // namespace systole::trace

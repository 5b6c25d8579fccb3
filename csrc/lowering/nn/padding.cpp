// Padding with an image's own elements: reflection and replication.
#include <algorithm>

#include "lowering/core/lowering.h"
#include "lowering/nn/spatial.h"

namespace systole::lowering {
namespace {

enum class Edge : uint8_t { reflect, replicate };

// What is added to the two ends of one dimension, and what is then cropped from them (as
// negatives).
struct Margins {
  int64_t dim, size, low, high, crop_low, crop_high;
};

std::vector<Margins> checked_margins(const Tensor& self, int64_t rank, const Dims& padding,
                                     Edge edge) {
  require_image(self, rank);
  require(std::ssize(padding) == 2 * rank && self.dtype() != pred, "cannot pad ", self.type());
  std::vector<Margins> all;
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t dim = self.rank() - 1 - i, size = self.size(dim), low = padding[2 * i],
                  high = padding[2 * i + 1];
    require(std::max(low, high) < (edge == Edge::reflect ? size : INT32_MAX) &&
                std::min(low, high) > INT32_MIN && size + low + high > 0,
            "the padding does not fit");
    all.push_back({dim, size, std::max<int64_t>(low, 0), std::max<int64_t>(high, 0),
                   std::min<int64_t>(low, 0), std::min<int64_t>(high, 0)});
  }
  return all;
}

template <Edge kEdge, int kRank>
Tensor padded(const Tensor& self, const Dims& padding) {
  Value x = self;
  for (const Margins& m : checked_margins(self, kRank, padding, kEdge)) {
    const auto margin = [&](int64_t length, int64_t mirrored, int64_t edge) {
      return kEdge == Edge::reflect
                 ? reverse(narrow(x, m.dim, mirrored, length), {m.dim})
                 : broadcast_to(narrow(x, m.dim, edge, 1), with(x.dims(), m.dim, length));
    };
    x = concatenate({margin(m.low, 1, 0), x, margin(m.high, m.size - 1 - m.high, m.size - 1)},
                    m.dim);
    x = pad_dim(x, 0, m.dim, m.crop_low, m.crop_high);
  }
  return in_format_of(self, x);
}

template <Edge kEdge, int kRank>
Tensor padded_backward(const Tensor& grad, const Tensor& self, const Dims& padding) {
  const DType dtype = common_float({grad, self}, true);
  Value g = widen(grad);
  for (const Margins& m : checked_margins(self, kRank, padding, kEdge)) {
    g = pad_dim(g, 0, m.dim, -m.crop_low, -m.crop_high);
    require(g.size(m.dim) == m.low + m.size + m.high, "the gradient does not fit");
    const auto folded = [&](int64_t start, int64_t length, int64_t mirrored, int64_t edge) {
      const Value margin = narrow(g, m.dim, start, length);
      return kEdge == Edge::reflect
                 ? pad_dim(reverse(margin, {m.dim}), 0, m.dim, mirrored, m.size - mirrored - length)
                 : pad_dim(sum(margin, {m.dim}, true), 0, m.dim, edge, m.size - edge - 1);
    };
    g = narrow(g, m.dim, m.low, m.size) + folded(0, m.low, 1, 0) +
        folded(m.low + m.size, m.high, m.size - 1 - m.high, m.size - 1);
  }
  require(g.dims() == self.dims(), "the gradient does not fit");
  return in_format_of(self, g.to(dtype));
}

const Lowerings lowerings{
    {"reflection_pad1d", padded<Edge::reflect, 1>},
    {"reflection_pad2d", padded<Edge::reflect, 2>},
    {"reflection_pad3d", padded<Edge::reflect, 3>},
    {"reflection_pad1d_backward", padded_backward<Edge::reflect, 1>},
    {"reflection_pad2d_backward", padded_backward<Edge::reflect, 2>},
    {"reflection_pad3d_backward", padded_backward<Edge::reflect, 3>},
    {"replication_pad1d", padded<Edge::replicate, 1>},
    {"replication_pad2d", padded<Edge::replicate, 2>},
    {"replication_pad3d", padded<Edge::replicate, 3>},
    {"replication_pad1d_backward", padded_backward<Edge::replicate, 1>},
    {"replication_pad2d_backward", padded_backward<Edge::replicate, 2>},
    {"replication_pad3d_backward", padded_backward<Edge::replicate, 3>},
};

}  // namespace
}  // namespace systole::lowering

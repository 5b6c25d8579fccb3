// Ops that rearrange elements into a new tensor.
#include <algorithm>

#include "lowering/lowering.h"

namespace systole::lowering {
namespace {

Tensor cat(const Tensors& tensors, int64_t dim) {
  const DType result = destination_dtype(result_type(tensors));
  require(can_cast(result_type(tensors), result), "the inputs cannot be cast to ", result);
  Values parts;
  for (const Tensor& tensor : tensors) {
    require(tensor.rank() > 0, "a tensor has no dimensions");
    // An empty vector goes with any shape.
    if (tensor.dims() != Dims{0}) parts.push_back(tensor.to(result));
  }
  if (parts.empty()) return zeros({0}, result);
  const Value joined = concatenate(parts, wrap_dim(dim, parts[0].rank()));
  const bool one_format = std::ranges::all_of(
      tensors, [&](const Tensor& x) { return !in_format_of(x, joined).layout.empty(); });
  return one_format ? in_format_of(tensors[0], joined) : joined;
}

template <bool kUpper>
Value triangle(const Tensor& self, int64_t diagonal) {
  require(self.rank() >= 2, "a triangle needs a matrix");
  const Dims matrix{self.size(-2), self.size(-1)};
  const Value offset = iota(matrix, 1) - iota(matrix, 0);
  diagonal = std::clamp(diagonal, -matrix[0], matrix[1]);
  return select(kUpper ? offset >= diagonal : offset <= diagonal, self, 0);
}

Tensor flip(const Tensor& self, const Dims& dims) {
  return laid_out(reverse(self, dims.empty() ? dims : wrap_dims(dims, self.rank())),
                  self.memory_order());
}

Value repeat(const Tensor& self, const Dims& repeats) {
  require(std::ssize(repeats) >= self.rank(), "too few repeats");
  const Dims sizes = join(Dims(repeats.size() - self.rank(), 1), self.dims());
  Dims split, mapping, merged;
  for (size_t i = 0; i < sizes.size(); ++i) {
    split.insert(split.end(), {repeats[i], sizes[i]});
    mapping.push_back(std::ssize(split) - 1);
    merged.push_back(repeats[i] * sizes[i]);
  }
  return reshape(broadcast_in_dim(reshape(self, sizes), split, mapping), merged);
}

const Lowerings lowerings{
    {"cat", cat},   {"tril", triangle<false>}, {"triu", triangle<true>},
    {"flip", flip}, {"repeat", repeat},
};

}  // namespace
}  // namespace systole::lowering

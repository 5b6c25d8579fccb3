// The entries of sparse tensors, whose indices are [sparse dimension, entry].
#include <algorithm>

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/index/scatter.h"

namespace systole::lowering {
namespace {

Value checked_coordinates(const Tensor& indices, const Dims& sizes) {
  require(indices.rank() == 2 && indices.size(0) == std::ssize(sizes), "the indices do not fit");
  for (int64_t dim = 0; dim < indices.size(0); ++dim) {
    const Value row = narrow(indices, 0, dim, 1);
    raise_if((row < 0) | (row >= sizes[dim]), ErrorKind::runtime,
             concat("size is inconsistent with indices: for dim ", dim, ", size is ", sizes[dim],
                    " but found index {}"),
             row);
  }
  return indices;
}

Value by_entry(const Value& dense, const Value& indices) {
  const Dims sizes = pick(dense.dims(), range(indices.size(0)));
  return transpose(indices, {1, 0}).to(index_type(std::ranges::max(sizes)));
}

// These two take indices that have been checked. A check of their own would make an optimizer's
// step copy the whole table.
Value entries_at(const Tensor& self, const Tensor& indices) {
  if (indices.size(0) == 0 || indices.size(1) == 0) {
    const Dims dims = inserted(drop(self.dims(), range(indices.size(0))), 0, indices.size(1));
    return indices.size(1) == 0 ? zeros(dims, self.dtype()) : broadcast_to(self, dims);
  }
  return gather(self, by_entry(self, indices), {range(indices.size(0))});
}

Value add_entries(const Tensor& self, const Tensor& indices, const Tensor& values,
                  const Coefficient& alpha) {
  if (values.numel() == 0) return self;
  const DType wide = opmath(self.dtype());
  const Value scaled = (alpha.checked_to(wide) * values.to(wide)).to(self.dtype());
  if (indices.size(0) == 0) return self + sum(scaled, {0});
  return without_widening([&](const Value& x, const Value& updates, const Combiner& combine) {
    return forms().put_slices(x, by_entry(self, indices), updates, range(indices.size(0)), combine);
  })(self, scaled, std::plus<>());
}

const Lowerings lowerings{
    {"systole::checked_coordinates(Tensor indices, int[] sizes) -> Tensor", checked_coordinates},
    {"systole::entries_at(Tensor self, Tensor indices) -> Tensor", entries_at},
    {"systole::add_entries_(Tensor(a!) self, Tensor indices, Tensor values, Scalar alpha) -> "
     "Tensor(a!)",
     add_entries},
};

}  // namespace
}  // namespace systole::lowering

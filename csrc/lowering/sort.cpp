// Sorting and top-k.
#include "lowering/sort.h"

#include "lowering/lowering.h"

namespace systole::lowering {
namespace {

Values sorted(const Tensor& self, Unused /*stable*/, Dim dim, bool descending) {
  const Values both = sort_with_indices(at_least_1d(self), dim, descending);
  return {reshape(both[0], self.dims()), reshape(both[1], self.dims()).to(i64)};
}

// XLA's top-k orders floats by their bits, so NaNs and zeros lose their sign first.
Values largest_along_last(const Value& x, int64_t k) {
  const Value key = select(is_nan(x), kNaN, select(x == 0, 0, x));
  const Dims dims = with(x.dims(), x.rank() - 1, k);
  return Builder::current().append("chlo.top_k", {key}, {{x.dtype(), dims}, {i32, dims}},
                                   {"k = $0 : i64", {{k}}});
}

Values topk(const Tensor& self, int64_t k, Dim dim, bool largest, Unused /*sorted*/) {
  const Value x = at_least_1d(self);
  require(k >= 0 && k <= x.size(dim) && x.dtype() != pred, "k is out of range");
  Values best;
  if (largest && is_float(x.dtype()) && opmath(x.dtype()) == f32 && k > 0 && x.numel() > 0) {
    for (const Value& part : largest_along_last(move_dim(x.to(f32), dim, x.rank() - 1), k)) {
      best.push_back(move_dim(part, x.rank() - 1, dim));
    }
  } else {
    for (const Value& part : sort_with_indices(x, dim, largest))
      best.push_back(narrow(part, dim, 0, k));
  }
  const Dims dims = self.rank() == 0 ? Dims{} : best[0].dims();
  return {reshape(best[0], dims).to(x.dtype()), reshape(best[1], dims).to(i64)};
}

const Lowerings lowerings{
    {"sort.stable", sorted},
    {"topk", topk},
};

}  // namespace

Values sort_with_indices(const Value& x, int64_t dim, bool descending) {
  require(!is_complex(x.dtype()) && x.size(dim) <= INT32_MAX, "cannot sort ", x.type());
  return sort({x, iota(x.dims(), dim)}, dim, [&](const Values& left, const Values& right) {
    const Value &low = descending ? right[0] : left[0], &high = descending ? left[0] : right[0];
    return (low < high) | (~is_nan(low) & is_nan(high));
  });
}

}  // namespace systole::lowering

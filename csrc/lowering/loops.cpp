#include "lowering/loops.h"

#include <algorithm>

#include "lowering/context.h"

namespace systole::lowering {
namespace {

// LLVM unrolls a loop of up to kMostFolded steps, and then vectorises the one around it.
constexpr int64_t kMostFolded = 16, kLeastFolded = 4, kLanes = 16;
// A smaller array gains more from fusing with its neighbours.
constexpr int64_t kLeastElements = 4096;

// Into how many pieces to cut `dim`. The innermost keeps a vector's width.
int64_t pieces_of(const Value& x, int64_t dim) {
  const int64_t size = x.size(dim);
  const bool innermost = product(drop(x.dims(), range(dim + 1))) == 1;
  const int64_t most = std::min(kMostFolded, innermost ? size / kLanes : size);
  for (int64_t pieces = most; pieces >= kLeastFolded; --pieces) {
    if (size % pieces == 0) return pieces;
  }
  return most;
}

// XLA's CPU backend combines one element at a time. This first lays pieces of the array on top of
// each other, which vectorises, until little is left.
Value reduce_in_stages(const Value& whole, const Value& initial, const Dims& dims, bool keepdim,
                       const Combiner& combine) {
  Value x = whole;
  while (target() == Target::cpu && x.dtype() == f32 && x.numel() >= kLeastElements &&
         !dims.empty()) {
    const int64_t dim = std::ranges::max(dims, {}, [&](int64_t d) { return pieces_of(x, d); });
    const int64_t pieces = pieces_of(x, dim);
    if (pieces < kLeastFolded) break;
    const int64_t length = x.size(dim) / pieces, rest = x.size(dim) % pieces;
    const Value folded = reduce(reshape(narrow(x, dim, 0, pieces * length),
                                        inserted(with(x.dims(), dim, length), dim, pieces)),
                                initial, {dim}, combine);
    x = rest == 0 ? kept(folded)
                  : kept(concatenate({kept(folded), reduce(narrow(x, dim, pieces * length, rest),
                                                           initial, {dim}, combine, true)},
                                     dim));
  }
  return reduce(x, initial, dims, combine, keepdim);
}

}  // namespace

Value kept(const Value& x) {
  return target() == Target::cpu ? emit("optimization_barrier", {x}, x.type()) : x;
}

Value in_one_loop(const Value& x) {
  if (target() != Target::cpu || x.numel() < kLeastElements || x.size(-1) >= kLanes) return x;
  return reshape(kept(flatten(x)), x.dims());
}

Value fast_sum(const Value& x, const Dims& dims, bool keepdim) {
  return reduce_in_stages(x, scalar(x.dtype(), 0), dims, keepdim, std::plus<>());
}

Value softmax_shift(const Value& x, int64_t dim) {
  if (target() != Target::cpu) return amax(x, {dim}, true);
  // There, passing NaNs on triples the time.
  return reduce_in_stages(x, lowest(x.dtype()), {dim}, true,
                          [](const Value& a, const Value& b) { return select(b > a, b, a); });
}

}  // namespace systole::lowering

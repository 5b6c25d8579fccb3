#include "lowering/core/loops.h"

#include "hlo/cpu_forms.h"
#include "lowering/core/context.h"

namespace systole::lowering {
namespace {

Value staged(const Value& x, const Value& initial, const Dims& dims, bool keepdim,
             const Combiner& combine) {
  Value result = reduce(x, initial, dims, combine);
  if (dims.empty()) return result;
  if (target() == Target::cpu && x.dtype() == f32) result = hint_stages(result);
  Dims shape = x.dims();
  for (int64_t dim : dims) shape[dim] = 1;
  return keepdim ? reshape(result, shape) : result;
}

}  // namespace

Value kept(const Value& x) { return target() == Target::cpu ? barrier(x) : x; }

Value in_one_loop(const Value& x) { return target() == Target::cpu ? hint_one_loop(x) : x; }

Value fast_sum(const Value& x, const Dims& dims, bool keepdim) {
  return staged(x, scalar(x.dtype(), 0), dims, keepdim, std::plus<>());
}

Value softmax_shift(const Value& x, int64_t dim) {
  if (target() != Target::cpu) return amax(x, {dim}, true);
  // There, passing NaNs on triples the time.
  return staged(x, lowest(x.dtype()), {dim}, true,
                [](const Value& a, const Value& b) { return select(b > a, b, a); });
}

}  // namespace systole::lowering

#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// `torch.gather` and `torch.scatter` without checks: `index` has the shape of `x` but along `dim`.
Value take_along(const Value& x, int64_t dim, const Value& index);
Value put_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                const Combiner& combine = {});

// One of the reductions that PyTorch names with a string. A "mean" is a sum that is divided later.
struct Reduction {
  Reduction(const std::string& name, DType dtype);

  Value identity;
  Combiner combine;
};

using Put = std::function<Value(const Value& x, const Value& updates, const Combiner& combine)>;

// `scatter_reduce`, for any way to `put` updates into an array.
Value reduce_into(const Value& x, const Value& updates, const std::string& how, bool include_self,
                  const Put& put);

}  // namespace systole::lowering

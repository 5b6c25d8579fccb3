#pragma once

#include "lowering/tensor.h"

namespace systole::lowering {

// `torch.gather` and `torch.scatter` without checks: `index` has the shape of `x` but along `dim`.
Value take_along(const Value& x, int64_t dim, const Value& index);
Value put_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                const Combiner& combine = {});

}  // namespace systole::lowering

#pragma once

#include "lowering/core/forms.h"

namespace systole::target::cpu {

using namespace lowering;

// The forms that XLA's CPU backend runs well. Each was found by profiling the benchmarks.
class CpuForms final : public Forms {
 public:
  Value materialized(const Value& x) const override;
  Value in_one_loop(const Value& x) const override;
  Value sum(const Value& x, const Dims& dims, bool keepdim) const override;
  Value softmax_shift(const Value& x, int64_t dim) const override;
  Value put_slices(const Value& x, const Value& coordinates, const Value& updates, const Dims& dims,
                   const Combiner& combine) const override;
  DType dtype_for_partial_write(DType dtype, int64_t bytes) const override;
  Values reduce_windows(Values inputs, const Values& initial, const Sliding& sliding,
                        const Reducer& reducer) const override;
};

}  // namespace systole::target::cpu

#pragma once

#include "target/cpu/kernels/axes.h"

namespace systole::target::cpu {

// A reduction of f32 in runs of `width` adjacent elements. Each index of `kept` has a result, or a
// run of them if the runs are kept.
struct Fold {
  // A sum, or else the maximum of what is not NaN.
  bool sums;
  bool keeps_runs;
  int64_t offset, width;
  Axes kept, reduced;

  Dims numbers() const;
};

void fold(const pjrt::ffi::Call& call, NumberReader in);

// Running sums along the middle of three dimensions. The numbers: the dtype, which is f32, i32 or
// i64; the three sizes.
void running_sums(const pjrt::ffi::Call& call, NumberReader in);

}  // namespace systole::target::cpu

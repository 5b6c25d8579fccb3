#pragma once

#include "lowering/core/tensor.h"

// The forms of loop that the CPU plugin runs well. For other targets these are the plain ops.
namespace systole::lowering {

// On the CPU, `x` is computed once, into memory, and not again inside each op that uses it.
Value kept(const Value& x);

// The result of elementwise ops on arrays of its own shape, computed in one flat loop where its
// last dimension is too short for the CPU to vectorise.
Value in_one_loop(const Value& x);

// `sum`, in the form that the target runs fastest. For the hot paths, outside reducers and loops.
Value fast_sum(const Value& x, const Dims& dims, bool keepdim = false);
// The maximum along `dim`, which is kept. It may ignore a NaN, which `exp` passes on anyway.
Value softmax_shift(const Value& x, int64_t dim);

}  // namespace systole::lowering

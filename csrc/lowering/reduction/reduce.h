#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

Value mean(const Value& x, const Dims& dims, bool keepdim = false);
// A mean that is exact for equal elements, so that they have no variance. It keeps `dims`, and
// takes a second pass, for the mean of the elements less the rough mean.
Value centre_of(const Value& x, const Dims& dims);
Value corrected_mean(const Value& rough, const Value& mean_error);
// The dtype of a sum or product: the one asked for, else the destination's, else int64 or `self`'s.
DType accumulated_type(const Tensor& self, std::optional<DType> asked);
// `self` in the dtype that a sum or product with this result runs in.
Value accumuland(const Tensor& self, DType result);
// The int64 sum of integers or bools, which makes no wider copy of a large `x`.
Value integer_sum(const Value& x, const Dims& dims, bool keepdim = false);
// `x`, scaled down wherever its norm over `dims` exceeds `limit`.
Value limit_norm(const Value& x, double order, const Dims& dims, const Tensor& limit);

}  // namespace systole::lowering

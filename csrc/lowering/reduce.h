#pragma once

#include "lowering/tensor.h"

namespace systole::lowering {

// The shape that reducing `dims` of `x` leaves.
Dims reduced_dims(const Value& x, const Dims& dims, bool keepdim);
Value mean(const Value& x, const Dims& dims, bool keepdim = false);
// The dtype of a sum or product: the one asked for, else the destination's, else int64 or `self`'s.
DType accumulated_type(const Tensor& self, std::optional<DType> asked);

}  // namespace systole::lowering

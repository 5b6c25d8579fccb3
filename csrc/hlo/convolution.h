#pragma once

#include "hlo/reduction.h"

namespace systole::hlo {

// Into how many groups the input's features, or its batch, are split. Each group meets its own
// share of the kernel's output features.
struct Groups {
  int64_t features = 1;
  int64_t batch = 1;
};

// [batch, space..., in] x [space..., in, out] -> [batch, space..., out], of `dtype`. The window
// covers the spatial dimensions only, and takes its sizes from the kernel. Negative edges crop.
Value convolve(const Value& x, const Value& kernel, Window window, Groups groups, DType dtype);

}  // namespace systole::hlo

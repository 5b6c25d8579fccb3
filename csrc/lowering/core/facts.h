#pragma once

#include <cstdint>

namespace systole::lowering {

// What a lowering may need to know of the compiler and the hardware that it is for.
struct Facts {
  // If not, a float64 is a pair of float32s: it has their range, about 45 bits, and no FFT or
  // complex linear algebra.
  bool has_ieee_float64 = true;
  bool has_int64_dot = true;
  // Of the widest integers that can be convolved.
  int integer_convolution_bits = 0;
  // Whether it runs Mosaic, which is what Pallas kernels are lowered to.
  bool runs_mosaic = false;
  // Up to so many elements, comparing with all of them is faster than a binary search.
  int64_t longest_linear_search = 16;
};

}  // namespace systole::lowering

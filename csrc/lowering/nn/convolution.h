#pragma once

#include "lowering/nn/spatial.h"

namespace systole::lowering {

// A convolution from an input to an output, and its two transposes. What PyTorch calls a transposed
// convolution runs the same three with the roles of input and output exchanged.
//
// Images are [batch, space..., channel] here, and kernels [space..., in, out]. Some targets take no
// other order, and the rest choose their own anyway.
class Convolution {
 public:
  Convolution(Sliding sliding, int64_t groups) : sliding_(std::move(sliding)), groups_(groups) {
    sliding_.resolve();
  }
  virtual ~Convolution() = default;

  const Sliding& sliding() const { return sliding_; }
  // Each of the three, from the other two.
  virtual Value output(const Value& input, const Value& kernel) const;
  virtual Value input(const Value& output, const Value& kernel) const;
  virtual Value kernel(const Value& input, const Value& output) const;

 protected:
  // The one instruction that each comes down to. The window's sizes are the kernel's.
  virtual Value run(const Value& x, const Value& kernel, const Window& window, Groups groups) const;
  Window window(const Dims& strides, const Dims& dilations) const;

  Sliding sliding_;
  int64_t groups_;
};

}  // namespace systole::lowering

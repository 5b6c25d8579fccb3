#pragma once

#include "hlo/ir.h"

namespace systole::hlo {

// A convolution works with the channels last, and PyTorch's images have them second. This leaves an
// image as its convolution made it through all the ops that do not care, so that the transposes
// between two convolutions cancel. XLA would fuse them into those ops, as strided reads.
Function with_channels_last(const Function& original);

// The same, and any other large transpose is likewise put off for as long as the ops do not care.
Function with_late_transposes(const Function& original);

}  // namespace systole::hlo

#pragma once

namespace systole::aten {

// PyTorch's CPU kernels for `convolution_overrideable` and its backward only raise "not
// implemented". With real ones, a convolution that we refuse falls back, or raises the CPU's own
// error, like any other op.
void register_cpu_convolutions();

}  // namespace systole::aten

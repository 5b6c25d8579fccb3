// Ops that fill a tensor from numbers alone. Factories are `empty` and then one of these.
#include "lowering/lowering.h"

namespace systole::lowering {
namespace {

Value fill(const Tensor& self, const Tensor& value) {
  require(value.rank() == 0, "the value must have no dimensions");
  return broadcast_to(value.checked_to(self.dtype()), self.dims());
}

Value arange(const Tensor& self, const Tensor& start, const Coefficient& step) {
  // In float32, start + step * i loses digits that PyTorch keeps; a TPU has no cheap float64.
  const DType wide = !is_float(self.dtype())   ? self.dtype()
                     : target() == Target::tpu ? opmath(self.dtype())
                                               : f64;
  const Value index = flat_iota(self.dims(), self.numel() > INT32_MAX ? i64 : i32).to(wide);
  return (start.to(wide) + step.to(wide) * index).to(self.dtype());
}

const Lowerings lowerings{
    {"fill_.Scalar", fill},
    {"fill_.Tensor", fill},
    {"zero_", [](const Tensor& self) { return zeros_like(self); }},
    {"systole::arange_(Tensor(a!) self, Scalar start, Scalar step) -> Tensor(a!)", arange},
};

}  // namespace
}  // namespace systole::lowering

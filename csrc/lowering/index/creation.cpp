// Ops that fill a tensor from numbers alone. Factories are `empty` and then one of these.
#include <algorithm>
#include <cmath>

#include "lowering/core/pointwise.h"

namespace systole::lowering {
namespace {

Value fill(const Tensor& self, const Tensor& value) {
  require(value.rank() == 0, "the value must have no dimensions");
  return broadcast_to(value.checked_to(self.dtype()), self.dims());
}

// In float32, start + step * i loses digits that PyTorch keeps; a TPU has no cheap float64.
DType precise(DType dtype) {
  if (!is_inexact(dtype)) return dtype;
  return !facts().has_ieee_float64 ? opmath(dtype) : is_complex(dtype) ? c128 : f64;
}

Value positions(const Dims& dims) { return flat_iota(dims, index_type(product(dims))); }

Value arange(const Tensor& self, const Tensor& start, const Coefficient& step) {
  const DType wide = precise(self.dtype());
  return (start.to(wide) + step.to(wide) * positions(self.dims()).to(wide)).to(self.dtype());
}

// An `out` that has the right number of elements keeps its shape.
Value shaped_for(const Tensor& out, const Value& sequence) {
  return out.numel() == sequence.numel() ? reshape(sequence, out.dims()) : sequence;
}

// `torch.range`, which includes its end.
Value closed_range(double start, double end, double step, const Tensor& out) {
  const DType dtype = destination_dtype(default_dtype());
  require(is_integer(dtype) || is_float(dtype), "not implemented for ", dtype);
  if (is_integer(dtype)) {
    for (double* number : {&start, &end, &step}) *number = std::trunc(*number);
    require(std::max(std::abs(start), std::abs(end)) < 0x1p53, "the bounds are too large");
  }
  const double steps = (end - start) / step;
  require(steps >= 0 && steps < 0x1p53, "the bounds do not suit the step");
  const Value counts = positions({static_cast<int64_t>(steps) + 1}).to(precise(dtype));
  return shaped_for(out, (start + step * counts).to(dtype));
}

// Each half counts from its own end, so that both ends are exact.
Value evenly_spaced(const Value& start, const Value& end, int64_t steps, const Tensor& out) {
  if (steps == 1) return shaped_for(out, reshape(start, {1}));
  const Value index = shaped_for(out, positions({steps})), step = (end - start) / (steps - 1);
  return select(index < steps / 2, start + step * index.to(step.dtype()),
                end - step * (steps - 1 - index).to(step.dtype()));
}

DType spaced_dtype() {
  const DType dtype = destination_dtype(default_dtype());
  return is_integer(dtype) ? dtype : within(Domain::complex, dtype);
}

Value linspace(const Tensor& start, const Tensor& end, int64_t steps, const Tensor& out) {
  const DType dtype = spaced_dtype(), wide = is_integer(dtype) ? f64 : opmath(dtype);
  return evenly_spaced(start.checked_to(dtype).to(wide), end.checked_to(dtype).to(wide), steps, out)
      .to(dtype);
}

Value logspace(const Tensor& start, const Tensor& end, int64_t steps, const Tensor& base,
               const Tensor& out) {
  const DType dtype = spaced_dtype(), wide = is_integer(dtype) ? f64 : precise(dtype);
  const auto exponent = [&](const Tensor& number) {
    return steps == 1 ? number.checked_to(wide) : number.checked_to(dtype).to(wide);
  };
  return power(base.to(wide), evenly_spaced(exponent(start), exponent(end), steps, out)).to(dtype);
}

Value eye(int64_t rows, int64_t columns) {
  const Dims dims{rows, columns};
  const DType counter = index_type(std::max(rows, columns));
  return (iota(dims, 0, counter) == iota(dims, 1, counter)).to(destination_dtype(default_dtype()));
}

const Lowerings lowerings{
    {"fill_.Scalar", fill},
    {"fill_.Tensor", fill},
    {"zero_", [](const Tensor& self) { return zeros_like(self); }},
    {"systole::arange_(Tensor(a!) self, Scalar start, Scalar step) -> Tensor(a!)", arange},
    // Autograd's stand-in for a missing tangent. XLA folds these zeros away too.
    {"_efficientzerotensor",
     [](const Dims& dims, std::optional<DType> dtype) {
       return zeros(dims, dtype.value_or(default_dtype()));
     }},
    {"range.out", closed_range},
    {"range.out_",
     [](double start, double end, const Tensor& out) { return closed_range(start, end, 1, out); }},
    {"linspace.out", linspace},
    {"logspace.out", logspace},
    {"eye.out", [](int64_t size) { return eye(size, size); }},
    {"eye.m_out", eye},
};

}  // namespace
}  // namespace systole::lowering

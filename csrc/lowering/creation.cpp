// Ops that fill a tensor from numbers alone. Factories are `empty` and then one of these.
#include <algorithm>
#include <cmath>

#include "lowering/pointwise.h"

namespace systole::lowering {
namespace {

Value fill(const Tensor& self, const Tensor& value) {
  require(value.rank() == 0, "the value must have no dimensions");
  return broadcast_to(value.checked_to(self.dtype()), self.dims());
}

// In float32, start + step * i loses digits that PyTorch keeps; a TPU has no cheap float64.
DType precise(DType dtype) {
  if (!is_inexact(dtype)) return dtype;
  return target() == Target::tpu ? opmath(dtype) : is_complex(dtype) ? c128 : f64;
}

Value positions(const Dims& dims) { return flat_iota(dims, product(dims) > INT32_MAX ? i64 : i32); }

Value arange(const Tensor& self, const Tensor& start, const Coefficient& step) {
  const DType wide = precise(self.dtype());
  return (start.to(wide) + step.to(wide) * positions(self.dims()).to(wide)).to(self.dtype());
}

// `torch.range`, which includes its end.
Value closed_range(double start, double end, double step) {
  const DType dtype = destination_dtype(default_dtype());
  require(is_integer(dtype) || is_float(dtype), "not implemented for ", dtype);
  if (is_integer(dtype)) {
    for (double* number : {&start, &end, &step}) *number = std::trunc(*number);
    require(std::max(std::abs(start), std::abs(end)) < 0x1p53, "the bounds are too large");
  }
  const double steps = (end - start) / step;
  require(steps >= 0 && steps < 0x1p53, "the bounds do not suit the step");
  return (start + step * positions({static_cast<int64_t>(steps) + 1}).to(precise(dtype))).to(dtype);
}

// Each half counts from its own end, so that both ends are exact.
Value evenly_spaced(const Value& start, const Value& end, int64_t steps) {
  if (steps == 1) return reshape(start, {1});
  const Value index = positions({steps}), step = (end - start) / (steps - 1);
  return select(index < steps / 2, start + step * index.to(step.dtype()),
                end - step * (steps - 1 - index).to(step.dtype()));
}

DType spaced_dtype() {
  const DType dtype = destination_dtype(default_dtype());
  return is_integer(dtype) ? dtype : within(Domain::complex, dtype);
}

Value linspace(const Tensor& start, const Tensor& end, int64_t steps) {
  const DType dtype = spaced_dtype(), wide = is_integer(dtype) ? f64 : opmath(dtype);
  return evenly_spaced(start.checked_to(dtype).to(wide), end.checked_to(dtype).to(wide), steps)
      .to(dtype);
}

Value logspace(const Tensor& start, const Tensor& end, int64_t steps, const Tensor& base) {
  const DType dtype = spaced_dtype(), wide = is_integer(dtype) ? f64 : precise(dtype);
  const auto exponent = [&](const Tensor& number) {
    return steps == 1 ? number.checked_to(wide) : number.checked_to(dtype).to(wide);
  };
  return power(base.to(wide), evenly_spaced(exponent(start), exponent(end), steps)).to(dtype);
}

Value eye(int64_t rows, int64_t columns) {
  const Dims dims{rows, columns};
  const DType counter = std::max(rows, columns) > INT32_MAX ? i64 : i32;
  return (iota(dims, 0, counter) == iota(dims, 1, counter)).to(destination_dtype(default_dtype()));
}

template <bool kUpper>
Value triangle_indices(int64_t rows, int64_t columns, int64_t offset, std::optional<DType> asked) {
  const DType dtype = asked.value_or(destination_dtype(i64));
  require(dtype == i32 || dtype == i64, "indices must be int32 or int64");
  require(std::min(rows, columns) >= 0 && std::max(rows, columns) < 1 << 30, "bad size of matrix");
  offset = std::clamp(offset, -rows, columns);
  // The rows that have elements.
  const int64_t top = kUpper ? 0 : std::max<int64_t>(-offset, 0);
  const int64_t bottom = columns == 0 ? top : kUpper ? std::min(rows, columns - offset) : rows;
  int64_t count = 0;
  for (int64_t row = top; row < bottom; ++row) {
    count += std::min(columns, kUpper ? columns - row - offset : row + offset + 1);
    require(count <= INT32_MAX, "there are too many indices");
  }
  if (count == 0) return zeros({2, 0}, dtype);
  const Value diagonal = iota({bottom - top}, 0) + (top + offset);
  const Value lengths = minimum(kUpper ? columns - diagonal : diagonal + 1, columns);
  const Value starts = scan(lengths, 0, 0, std::plus<>()) - lengths, index = iota({count}, 0);
  const Value opens =
      scatter(zeros({count}, i32), unsqueeze(starts, 1), full_like(starts, 1), {{0}});
  const Value row = scan(opens, 0, 0, std::plus<>()) + (top - 1);
  const Value along = index - scan(opens * index, 0, 0, maximum);
  return stack({row, kUpper ? along + maximum(row + offset, 0) : along}, 0).to(dtype);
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
    {"linspace.out", linspace},
    {"logspace.out", logspace},
    {"eye.out", [](int64_t size) { return eye(size, size); }},
    {"eye.m_out", eye},
    {"tril_indices", triangle_indices<false>},
    {"triu_indices", triangle_indices<true>},
};

}  // namespace
}  // namespace systole::lowering

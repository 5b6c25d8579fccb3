// Discrete Fourier transforms.
#include <algorithm>
#include <cmath>

#include "hlo/attributes.h"
#include "lowering/core/lowering.h"

namespace systole::lowering {
namespace {

// PyTorch's `normalization` is the power of the square root of the length that divides a result.
// XLA's inverse transforms have this one built in.
constexpr int64_t kByLength = 2;

// `length` is the length of the signal.
Value transform(FftKind kind, const Value& x, int64_t dim, int64_t length, int64_t result_size,
                DType dtype) {
  require(length > 0, "a signal cannot be empty");
  if (x.numel() == 0) return zeros(with(x.dims(), dim, result_size), dtype);
  const int64_t last = x.rank() - 1;
  const Value signals = move_dim(x, dim, last);
  const Value result =
      emit(Opcode::fft, {signals}, {dtype, with(signals.dims(), last, result_size)},
           attr::Fft{kind, length});
  return move_dim(result, last, dim);
}

Value complex_transforms(Value x, const Dims& dims, bool forward) {
  for (int64_t dim : dims) {
    x = transform(forward ? FftKind::forward : FftKind::inverse, x, dim, x.size(dim), x.size(dim),
                  x.dtype());
  }
  return x;
}

Value normalized(const Value& x, const Dims& lengths, int64_t normalization, bool forward) {
  require(normalization >= 0 && normalization <= kByLength, "unknown normalization");
  const int64_t halves = (forward ? 0 : kByLength) - normalization;
  if (halves == 0) return x;
  const double factor =
      std::pow(static_cast<double>(product(lengths)), static_cast<double>(halves) / 2);
  return is_complex(x.dtype()) ? complex(real(x) * factor, imag(x) * factor) : x * factor;
}

void require_signal(const Tensor& self, const Dims& dims, bool complex_input) {
  const DType part = real_type(self.dtype());
  require((part == f32 || part == f64) && is_complex(self.dtype()) == complex_input,
          "not implemented for ", self.dtype());
  require(part == f32 || facts().has_ieee_float64, "a TPU has no double-precision FFT");
  for (int64_t dim : dims) require(dim >= 0 && dim < self.rank(), "no dimension ", dim);
  require(drop(range(self.rank()), dims).size() + dims.size() == self.dims().size(),
          "a dimension is repeated");
}

Dims all_but_last(const Dims& dims) {
  require(!dims.empty(), "a real transform needs a dimension");
  return {dims.begin(), dims.end() - 1};
}

Dims outermost_first(Dims dims, const Dims& strides) {
  std::ranges::stable_sort(dims, [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return dims;
}

// As with MKL and cuFFT, the signals lie innermost, and `last` inside the others.
Dims signals_innermost(const Dims& strides, const Dims& others, const Dims& last = {}) {
  // PyTorch partitions too, which decides between dimensions of equal strides.
  Dims batch = range(std::ssize(strides));
  const auto signals = std::ranges::partition(
      batch, [&](int64_t dim) { return !contains(others, dim) && !contains(last, dim); });
  batch.erase(signals.begin(), signals.end());
  return join(join(outermost_first(batch, strides), outermost_first(others, strides)), last);
}

Tensor complex_to_complex(const Tensor& self, const Dims& dims, int64_t normalization,
                          bool forward) {
  require_signal(self, dims, true);
  return laid_out(normalized(complex_transforms(self, dims, forward), pick(self.dims(), dims),
                             normalization, forward),
                  signals_innermost(self.strides, dims));
}

Tensor real_to_complex(const Tensor& self, const Dims& dims, int64_t normalization, bool onesided) {
  require_signal(self, dims, false);
  const DType dtype = complex_type(self.dtype());
  const Dims others = all_but_last(dims);
  const int64_t length = self.size(dims.back());
  const Value spectrum =
      onesided ? complex_transforms(transform(FftKind::real_forward, self, dims.back(), length,
                                              length / 2 + 1, dtype),
                                    others, true)
               : complex_transforms(self.to(dtype), dims, true);
  return laid_out(normalized(spectrum, pick(self.dims(), dims), normalization, true),
                  signals_innermost(self.strides, others, {dims.back()}));
}

Tensor complex_to_real(const Tensor& self, const Dims& dims, int64_t normalization,
                       int64_t length) {
  require_signal(self, dims, true);
  const Dims others = all_but_last(dims);
  const int64_t dim = dims.back();
  const Value half = complex_transforms(narrow(self, dim, 0, length / 2 + 1), others, false);
  // The first and the Nyquist terms of a real signal are real. XLA does not promise to ignore the
  // rest.
  const Value index = iota(half.dims(), dim);
  const Value spectrum =
      complex(real(half), select((index == 0) | (index * 2 == length), 0, imag(half)));
  const Value signal =
      transform(FftKind::real_inverse, spectrum, dim, length, length, real_type(self.dtype()));
  // The complex transforms come first, and have moved their own dimensions inwards.
  const Dims order = others.empty() ? outermost_first(range(self.rank()), self.strides)
                                    : signals_innermost(self.strides, others);
  Dims batch = order;
  std::erase(batch, dim);
  return laid_out(normalized(signal, pick(signal.dims(), dims), normalization, false),
                  join(batch, {dim}));
}

const Lowerings lowerings{
    {"_fft_c2c", complex_to_complex},
    {"_fft_r2c", real_to_complex},
    {"_fft_c2r", complex_to_real},
};

}  // namespace
}  // namespace systole::lowering

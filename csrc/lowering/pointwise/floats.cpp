// Ops on the sign, exponent and significand of floating-point numbers.
#include "lowering/pointwise/floats.h"

#include <cmath>

#include "lowering/core/pointwise.h"
#include "lowering/core/strides.h"

namespace systole::lowering {
namespace {

int exponent_bias(DType dtype) {
  return (1 << (8 * item_size(dtype) - significand_bits(dtype) - 1)) - 1;
}

void require_bits(DType dtype) {
  require(dtype != f64 || facts().has_ieee_float64, "a TPU's float64 does not have IEEE's bits");
}

// For i32 exponents of normal numbers.
Value power_of_two(const Value& exponent, DType dtype) {
  return dtype == f32 ? bitcast((exponent + 127) << 23, f32) : power(2, exponent.to(dtype));
}

Values frexp(const Tensor& self) {
  require_bits(within(Domain::real, self.dtype()));
  require(destination_dtype(self.dtype()) == self.dtype(), "the mantissa's dtype differs");
  const Value x = widen(self);
  const DType word = x.dtype() == f64 ? i64 : i32;
  const int stored = significand_bits(x.dtype()) - 1;
  const int64_t half = exponent_bias(x.dtype()) - 1, fraction = (int64_t{1} << stored) - 1;
  const Value size = bitcast(x, word) & highest(word), subnormal = size <= fraction;
  // A subnormal's bits, read as an integer, are the number times a power of two.
  const Value bits = select(subnormal, bitcast(size.to(x.dtype()), word), size);
  const Value exponent =
      (bits >> stored) - select(subnormal, scalar(word, 2 * half + stored), half);
  const Value mantissa = bitcast((bits & fraction) | half << stored, x.dtype());
  const Value regular = is_finite(x) & (size != 0);
  return {select(regular, copysign(mantissa, x), x).to(self.dtype()),
          select(regular, exponent, 0).to(i32)};
}

Value scale_by_power(const Tensor& self, const Tensor& other) {
  if (is_float(self.dtype()) && !is_inexact(other.dtype()))
    return ldexp(widen(self), other).to(within(Domain::real, self.dtype()));
  const DType result = within(Domain::complex, inexact(result_type({self, other})));
  return (widen(self, result) * power(2, other.to(opmath(result)))).to(result);
}

Value nextafter(const Tensor& self, const Tensor& other) {
  const auto [from, to] = convert(within(Domain::real, result_type({self, other})), self, other);
  return next_after(from, to);
}

Value nan_to_num(const Tensor& self, const Tensor& nan, const Tensor& high, const Tensor& low) {
  require(destination_dtype(self.dtype()) == self.dtype(), "the result's dtype differs");
  if (!is_inexact(self.dtype())) return self;
  const DType part = real_type(within(Domain::complex, self.dtype()));
  const auto given = [&](const Tensor& number, double otherwise) {
    return number.defined() ? number.to(part) : scalar(part, otherwise);
  };
  const auto replace = [&](const Value& x) {
    const double most = largest_finite(part);
    return select(
        is_finite(x), x,
        select(x > 0, given(high, most), select(x < 0, given(low, -most), given(nan, 0))));
  };
  return is_complex(self.dtype()) ? complex(replace(real(self)), replace(imag(self)))
                                  : replace(self);
}

// PyTorch multiplies by powers of 2, which it makes contiguous.
Dims order_of_scaling(const Dims& dims, const Tensors& operands) {
  Tensor powers = operands[1];
  powers.strides = row_major_strides(powers.dims());
  return pointwise_order(dims, {operands[0], powers});
}

const PointwiseLowerings lowerings{
    {"frexp.Tensor", ordered<like_first, frexp>},
    {"ldexp.Tensor", ordered<order_of_scaling, scale_by_power>},
    {"copysign.Tensor", promoting_pair<copysign>},
    {"nextafter", nextafter},
    {"nan_to_num", ordered<like_first, nan_to_num>},
};

}  // namespace

int significand_bits(DType dtype) {
  within(Domain::real, dtype);
  return dtype == f64 ? 53 : dtype == f32 ? 24 : dtype == f16 ? 11 : 8;
}

double largest_finite(DType dtype) {
  return std::ldexp(2 - std::ldexp(2.0, -significand_bits(dtype)), exponent_bias(dtype));
}

double smallest_normal(DType dtype) { return std::ldexp(2.0, -exponent_bias(dtype)); }

Value ldexp(const Value& x, const Value& exponent) {
  // Three normal factors reach from the least number past the greatest.
  const int most = 3 * (exponent_bias(x.dtype()) - 3);
  const Value whole = clamp(exponent.to(f32), -most, most).to(i32), third = whole / 3;
  const Value factor = power_of_two(third, x.dtype());
  return x * factor * factor * power_of_two(whole - 2 * third, x.dtype());
}

Value copysign(const Value& size, const Value& sign) {
  return select(sign_bit(sign), -abs(size), abs(size));
}

Value next_after(const Value& from, const Value& towards) {
  require_bits(from.dtype());
  return binary(Opcode::next_after, from, towards);
}

}  // namespace systole::lowering

// Products of float8 matrices, with a scale for each tensor or for each row and column.
#include "lowering/core/lowering.h"
#include "lowering/linalg/matmul.h"

namespace systole::lowering {
namespace {

// The first two of PyTorch's ScalingType.
enum class Scaling : uint8_t { tensor, row };

Value scaled_product(const Tensor& a, const Tensor& b, const Tensor& a_scale, const Tensor& b_scale,
                     const Tensor& bias, Scaling scaling) {
  require(a.rank() == 2 && b.rank() == 2 && is_float8(a.dtype()) && is_float8(b.dtype()),
          "expected two float8 matrices");
  const auto checked = [&](const Tensor& scale, const Dims& row_wise) {
    require(scale.dtype() == f32 && (scaling == Scaling::tensor || scale.dims() == row_wise),
            scale.type(), " is neither a tensor-wise nor a row-wise scale");
    return scaling == Scaling::tensor ? reshape(scale, {}) : Value(scale);
  };
  // bfloat16 holds every float8 exactly.
  const DType common = a.dtype() == b.dtype() ? a.dtype() : bf16;
  const Value result = matmul(a.to(common), b.to(common)) * checked(a_scale, {a.size(0), 1}) *
                       checked(b_scale, {1, b.size(1)});
  if (!bias.defined()) return result;
  require(is_float(bias.dtype()) && !is_float8(bias.dtype()), "a bias cannot be of ", bias.dtype());
  return result + reshape(bias.to(f32), {b.size(1)});
}

Value scaled_mm(const Tensor& a, const Tensor& b, const Tensor& a_scale, const Tensor& b_scale,
                const Tensor& bias, const Tensor& result_scale, std::optional<DType> asked,
                Unused /*use_fast_accum*/) {
  const Scaling scaling =
      a_scale.numel() == 1 && b_scale.numel() == 1 ? Scaling::tensor : Scaling::row;
  Value result = scaled_product(a, b, a_scale, b_scale, bias, scaling);
  if (result_scale.defined()) {
    require(result_scale.numel() == 1 && result_scale.dtype() == f32, "expected a float32 scale");
    if (asked == f8e4m3fn || asked == f8e5m2) result = result * (1 / reshape(result_scale, {}));
  }
  return result.to(asked.value_or(destination_dtype(a.dtype())));
}

Value scaled_mm_v2(const Tensor& a, const Tensor& b, const Tensors& a_scales, const Dims& a_recipes,
                   const Dims& a_swizzles, const Tensors& b_scales, const Dims& b_recipes,
                   const Dims& b_swizzles, const Tensor& bias, std::optional<DType> asked,
                   const Dims& contracted, Unused /*use_fast_accum*/) {
  require(a_scales.size() == 1 && b_scales.size() == 1 && a_recipes == b_recipes &&
              (a_recipes == Dims{0} || a_recipes == Dims{1}),
          "only tensor-wise and row-wise scales are supported");
  for (int64_t swizzle : join(a_swizzles, b_swizzles)) require(swizzle == 0, "scales are swizzled");
  require(contracted.empty() || contracted == Dims{1, 0}, "contraction_dim must be (1, 0)");
  return scaled_product(a, b, a_scales[0], b_scales[0], bias, static_cast<Scaling>(a_recipes[0]))
      .to(asked.value_or(destination_dtype(a.dtype())));
}

const Lowerings lowerings{
    {"_scaled_mm", scaled_mm},
    {"_scaled_mm_v2", scaled_mm_v2},
};

}  // namespace
}  // namespace systole::lowering

// Products with weights that stay narrow in memory. `_serving/weights.py` describes the operands.
#include "lowering/linalg/linalg.h"
#include "lowering/linalg/matmul.h"
#include "lowering/linalg/matmul_grouped.h"

namespace systole::lowering::linalg {
namespace {

// Scaling each group's sums is cheaper than scaling its weights, if the rows are this much fewer.
constexpr int64_t kWeightsForASum = 4;

Value unpacked(const Value& codes) {
  return codes.dtype() == u8 ? concatenate({codes & 15, codes >> 4}, 1).to(i8) - 8 : codes;
}

// In float32. `zeros` may be undefined.
Value times_weight(const Value& x, const Value& codes, const Value& scales, const Value& zeros) {
  const int64_t rows = x.size(0), groups = scales.size(1), size = x.size(1) / groups;
  const Dims grouped{codes.size(0), groups, size};
  if (groups > 1 && rows * kWeightsForASum > size) {
    Value weight = reshape(unpacked(codes), grouped).to(f32);
    if (zeros.defined()) weight = weight - unsqueeze(zeros, 2).to(f32);
    weight = (weight * unsqueeze(scales, 2).to(f32)).to(x.dtype());
    return contract(x, reshape(weight, {codes.size(0), x.size(1)}), {{1}, {1}, {}, {}});
  }
  const Value parts = reshape(x, {rows, groups, size});
  const auto by_group = [](const Value& all) { return unsqueeze(transposed(all).to(f32), 1); };
  // [group, row, column]
  Value sums =
      contract(parts, reshape(unpacked(codes).to(x.dtype()), grouped), {{2}, {2}, {1}, {1}});
  if (zeros.defined())
    sums = sums - unsqueeze(transposed(sum(parts.to(f32), {2})), 2) * by_group(zeros);
  return sum(sums * by_group(scales), {0});
}

// With `ends`, the weight is a stack of experts, and the rows come in a group for each.
Value quantized_linear(const Tensor& x, const Tensor& codes, const Tensor& scales,
                       const Tensor& zeros, const Tensor& ends) {
  const DType dtype = common_float({x});
  const int64_t rank = ends.defined() ? 3 : 2;
  require(x.rank() == 2 && x.numel() > 0 && codes.rank() == rank && item_size(codes.dtype()) == 1 &&
              codes.size(-1) * (codes.dtype() == u8 ? 2 : 1) == x.size(1),
          "the codes do not fit the input");
  require(scales.numel() > 0 && scales.dims() == with(codes.dims(), rank - 1, scales.size(-1)) &&
              x.size(1) % scales.size(-1) == 0 &&
              (!zeros.defined() || zeros.dims() == scales.dims()),
          "the scales and the zeros do not fit the codes");
  if (!ends.defined()) return times_weight(x, codes, scales, zeros).to(dtype);
  require(ends.dims() == Dims{codes.size(0)} && ends.dtype() == i32,
          "ends must have an int32 for each expert");
  return multiply_by_group(x, ends, codes.size(1), [&](const Value& rows, const Value& expert) {
    return times_weight(rows, matrix_of(codes, expert), matrix_of(scales, expert),
                        zeros.defined() ? matrix_of(zeros, expert) : Value());
  });
}

const Lowerings lowerings{
    {"systole::quantized_linear(Tensor x, Tensor codes, Tensor scales, "
     "Tensor? zeros, Tensor? ends) -> Tensor",
     quantized_linear}};

}  // namespace
}  // namespace systole::lowering::linalg

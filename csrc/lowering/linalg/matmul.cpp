// Products of matrices and vectors.
#include "lowering/linalg/matmul.h"

#include <numbers>

#include "lowering/core/context.h"
#include "lowering/core/lowering.h"

namespace systole::lowering {
namespace {

// For a target that has no 64-bit integer dot. XLA fuses the products into the sum.
Value contract_elementwise(const Value& a, const Value& b, const Contraction& contraction) {
  const auto arranged = [](const Value& x, const Dims& batch, const Dims& contracted) {
    return transpose(x,
                     join(batch, join(drop(range(x.rank()), join(batch, contracted)), contracted)));
  };
  Value left = arranged(a, contraction.left_batch, contraction.left);
  Value right = arranged(b, contraction.right_batch, contraction.right);
  const int64_t batch = std::ssize(contraction.left_batch), inner = std::ssize(contraction.left);
  const int64_t rank = a.rank() + b.rank() - batch - inner;
  require(pick(a.dims(), contraction.left) == pick(b.dims(), contraction.right) &&
              pick(a.dims(), contraction.left_batch) == pick(b.dims(), contraction.right_batch),
          "cannot multiply ", a.type(), " and ", b.type());
  while (left.rank() < rank) left = unsqueeze(left, left.rank() - inner);
  while (right.rank() < rank) right = unsqueeze(right, batch);
  return sum(left * right, range(rank - inner, rank));
}

void require_ranks(const Tensor& a, int64_t a_rank, const Tensor& b, int64_t b_rank) {
  require(a.rank() == a_rank && b.rank() == b_rank, "cannot multiply ", a.type(), " and ",
          b.type());
  require(a.dtype() != pred && (a.dtype() == u8 || !is_unsigned(a.dtype())), "not implemented for ",
          a.dtype());
}

template <int kRank>
Value matrices(const Tensor& a, const Tensor& b) {
  require_ranks(a, kRank, b, kRank);
  return matmul(a, b);
}

Value matrix_vector(const Tensor& a, const Tensor& b) {
  require_ranks(a, 2, b, 1);
  return contract(a, b, {{1}, {0}});
}

Value summed_batch(const Tensor& a, const Tensor& b) {
  require_ranks(a, 3, b, 3);
  return contract(a, b, {{0, 2}, {0, 1}});
}

template <bool kConjugate>
Value vectors(const Tensor& a, const Tensor& b) {
  require_ranks(a, 1, b, 1);
  return contract(kConjugate ? conj(a) : Value(a), b, {{0}, {0}});
}

template <auto Product>
Value plain(const Tensor& a, const Tensor& b) {
  return Product(a, b).to(a.dtype());
}

// A factor of zero ignores its term, NaNs included.
Value term(const Coefficient& coefficient, const Value& x) {
  const Value factor = coefficient.checked_to(x.dtype());
  return select(factor == 0, 0, factor * x);
}

Value accumulate(const Tensor& self, const Value& product, const Coefficient& beta,
                 const Coefficient& alpha) {
  return term(alpha, product) + term(beta, broadcast_to(widen(self), product.dims()));
}

template <auto Product>
Value affine(const Tensor& self, const Tensor& a, const Tensor& b, const Coefficient& beta,
             const Coefficient& alpha) {
  require(self.dtype() == a.dtype(), "dtypes differ: ", self.dtype(), " and ", a.dtype());
  return accumulate(self, Product(a, b), beta, alpha).to(a.dtype());
}

// The `out_dtype` overloads can keep the float32 that 16-bit floats accumulate in.
Value rounded_as_asked(const Value& result, DType operands, DType asked) {
  require(asked == operands || asked == result.dtype(), "out_dtype must be ", operands,
          ", or float32 for 16-bit floats, but is ", asked);
  return result.to(asked);
}

template <int kRank>
Value plain_as(const Tensor& a, const Tensor& b, DType dtype) {
  return rounded_as_asked(matrices<kRank>(a, b), a.dtype(), dtype);
}

template <int kRank>
Value affine_as(const Tensor& self, const Tensor& a, const Tensor& b, DType dtype,
                const Coefficient& beta, const Coefficient& alpha) {
  require(self.dtype() == a.dtype() || self.dtype() == dtype, "the input must be of ", a.dtype(),
          " or of out_dtype, but is of ", self.dtype());
  return rounded_as_asked(accumulate(self, matrices<kRank>(a, b), beta, alpha), a.dtype(), dtype);
}

Value addmm_activation(const Tensor& self, const Tensor& a, const Tensor& b,
                       const Coefficient& beta, const Coefficient& alpha, bool use_gelu) {
  const Value x = widen(affine<matrices<2>>(self, a, b, beta, alpha));
  return (use_gelu ? x * 0.5 * (1 + erf(x * (1 / std::numbers::sqrt2))) : maximum(x, 0))
      .to(a.dtype());
}

Value int_mm(const Tensor& a, const Tensor& b) {
  require_ranks(a, 2, b, 2);
  require((a.dtype() == i8 || a.dtype() == u8) && b.dtype() == i8, "expected 8-bit integers");
  const DType common = promote(a.dtype(), b.dtype());
  return dot_general(a.to(common), b.to(common), {{1}, {0}}, i32);
}

Value addr(const Tensor& self, const Tensor& a, const Tensor& b, const Coefficient& beta,
           const Coefficient& alpha) {
  require(a.rank() == 1 && b.rank() == 1, "expected two vectors");
  const DType dtype = result_type({self, a, b});
  for (const DType factor : {beta.dtype(), alpha.dtype()}) {
    require(factor == pred ? dtype == pred : is_inexact(dtype) || is_integer(factor),
            "a factor of ", factor, " does not suit ", dtype);
  }
  const Value outer =
      alpha.checked_to(opmath(dtype)) * unsqueeze(widen(a, dtype), 1) * widen(b, dtype);
  return (term(beta, broadcast_to(widen(self, dtype), outer.dims())) + outer).to(dtype);
}

Value cross(const Tensor& a, const Tensor& b, Dim dim) {
  require(a.rank() == b.rank() && a.size(dim) == 3 && b.size(dim) == 3 && a.dtype() == b.dtype(),
          "no cross product of ", a.type(), " and ", b.type());
  const auto rolled = [&](const Tensor& x, int64_t shift) {
    return narrow(concatenate({widen(x), widen(x)}, dim), dim, shift, 3);
  };
  return (rolled(a, 1) * rolled(b, 2) - rolled(a, 2) * rolled(b, 1)).to(a.dtype());
}

// The sum of a * b over `dims`, which are kept. Sizes of one broadcast.
Value sum_of_products(Value a, Value b, const Dims& dims) {
  Dims result = broadcast_dims(a.dims(), b.dims()), batch, inner, left, right;
  for (int64_t dim : range(a.rank())) {
    const bool shared = a.size(dim) == b.size(dim);
    if (contains(dims, dim)) {
      // Only one of them varies along it.
      if (!shared) {
        a = sum(widen(a), {dim}, true);
        b = sum(widen(b), {dim}, true);
      }
      inner.push_back(dim);
      result[dim] = 1;
    } else {
      (shared ? batch : b.size(dim) == 1 ? left : right).push_back(dim);
    }
  }
  const Dims order = join(join(batch, left), join(right, inner));
  const auto arranged = [&](const Value& x, const Dims& own) {
    return reshape(transpose(x, order), {product(pick(result, batch)), product(pick(result, own)),
                                         product(pick(x.dims(), inner))});
  };
  const Value products = contract(arranged(a, left), arranged(b, right), {{2}, {2}, {0}, {0}});
  return transpose(reshape(products, pick(result, order)), inverse_permutation(order));
}

// PyTorch's own form issues a matmul for each output feature.
Value trilinear(const Tensor& a, const Tensor& b, const Tensor& c, const Dims& a_lacks,
                const Dims& b_lacks, const Dims& c_lacks, const Dims& summed, int64_t unrolled) {
  const int64_t rank = a.rank() + std::ssize(a_lacks);
  require(unrolled >= 0 && unrolled < rank && a.dtype() != pred, "invalid arguments");
  const auto wrapped = [&](const Dims& dims) {
    return dims.empty() ? dims : wrap_dims(dims, rank);
  };
  const auto expanded = [&](const Tensor& x, const Dims& lacks) {
    require(x.rank() + std::ssize(lacks) == rank && x.dtype() == a.dtype(), "operands differ");
    Dims dims = x.dims();
    for (int64_t dim : wrapped(lacks)) dims = inserted(dims, dim, 1);
    return reshape(x, dims);
  };
  const Values operands{expanded(a, a_lacks), expanded(b, b_lacks), expanded(c, c_lacks)};
  const Dims dims = wrapped(summed);
  // Start with the pair that leaves the least. What no result needs is pruned.
  Value partial, last;
  for (int i = 0; i < 3; ++i) {
    Dims early = dims;
    std::erase_if(early, [&](int64_t dim) { return operands[i].size(dim) != 1; });
    const Value pair = sum_of_products(operands[(i + 1) % 3], operands[(i + 2) % 3], early);
    if (i > 0 && pair.numel() >= partial.numel()) continue;
    partial = pair;
    last = operands[i];
  }
  const Value result = sum_of_products(partial, widen(last), dims);
  return reshape(result, drop(result.dims(), dims)).to(a.dtype());
}

// The first two of PyTorch's ScalingType.
enum class Scaling : uint8_t { tensor, row };

// Of float8 matrices, with a scale for each tensor or for each row and column.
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
    {"mm", plain<matrices<2>>},
    {"bmm", plain<matrices<3>>},
    {"mv", plain<matrix_vector>},
    {"dot", plain<vectors<false>>},
    {"vdot", plain<vectors<true>>},
    {"addmm", affine<matrices<2>>},
    {"baddbmm", affine<matrices<3>>},
    {"addmv", affine<matrix_vector>},
    {"addbmm", affine<summed_batch>},
    {"mm.dtype", plain_as<2>},
    {"bmm.dtype", plain_as<3>},
    {"addmm.dtype", affine_as<2>},
    {"baddbmm.dtype", affine_as<3>},
    {"_addmm_activation", addmm_activation},
    {"_int_mm", int_mm},
    {"linalg_cross", cross},
    {"_trilinear", trilinear},
    {"_scaled_mm", scaled_mm},
    {"_scaled_mm_v2", scaled_mm_v2},
};

const PointwiseLowerings pointwise_lowerings{{"addr", addr}};

}  // namespace

Value contract(const Value& a, const Value& b, const Contraction& contraction) {
  if (is_integer(a.dtype()) && item_size(a.dtype()) == 8 && !facts().has_int64_dot) {
    return contract_elementwise(a, b, contraction);
  }
  return dot_general(a, b, contraction, opmath(a.dtype()));
}

Value matmul(const Value& a, const Value& b) {
  const Dims batch = range(a.rank() - 2);
  return contract(a, b, {{a.rank() - 1}, {a.rank() - 2}, batch, batch});
}

}  // namespace systole::lowering

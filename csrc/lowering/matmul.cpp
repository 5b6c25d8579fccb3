// Products of matrices and vectors.
#include "lowering/matmul.h"

#include "lowering/lowering.h"

namespace systole::lowering {
namespace {

// A TPU has no 64-bit integer dot, so multiply and sum. XLA fuses the two.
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
  require(a.rank() == a_rank && b.rank() == b_rank && a.dtype() != pred, "cannot multiply ",
          a.type(), " and ", b.type());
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

// beta * self + alpha * product. A factor of zero ignores its term, NaNs included.
template <auto Product>
Value affine(const Tensor& self, const Tensor& a, const Tensor& b, const Coefficient& beta,
             const Coefficient& alpha) {
  require(self.dtype() == a.dtype(), "dtypes differ: ", self.dtype(), " and ", a.dtype());
  const Value product = Product(a, b);
  const auto term = [&](const Coefficient& coefficient, const Value& x) {
    const Value factor = coefficient.checked_to(product.dtype());
    return select(factor == 0, 0, factor * x);
  };
  return (term(alpha, product) + term(beta, broadcast_to(widen(self), product.dims())))
      .to(a.dtype());
}

const Lowerings lowerings{
    {"mm", plain<matrices<2>>},       {"bmm", plain<matrices<3>>},
    {"mv", plain<matrix_vector>},     {"dot", plain<vectors<false>>},
    {"vdot", plain<vectors<true>>},   {"addmm", affine<matrices<2>>},
    {"baddbmm", affine<matrices<3>>}, {"addmv", affine<matrix_vector>},
    {"addbmm", affine<summed_batch>},
};

}  // namespace

Value contract(const Value& a, const Value& b, const Contraction& contraction) {
  if (is_integer(a.dtype()) && item_size(a.dtype()) == 8 && target() == Target::tpu) {
    return contract_elementwise(a, b, contraction);
  }
  return dot_general(a, b, contraction, opmath(a.dtype()));
}

Value matmul(const Value& a, const Value& b) {
  const Dims batch = range(a.rank() - 2);
  return contract(a, b, {{a.rank() - 1}, {a.rank() - 2}, batch, batch});
}

}  // namespace systole::lowering

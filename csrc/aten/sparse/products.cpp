// Products of a sparse matrix and a dense one, and what their gradients need.
#include <ATen/TensorOperators.h>
#include <torch/library.h>

#include "aten/device/common.h"
#include "aten/sparse/entries.h"

namespace systole::aten::sparse {
namespace {

bool is_dense(const at::Tensor& x) { return x.layout() == at::kStrided; }

void check_factors(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2, "addmm: matrices expected, got ", a.dim(), "D and ",
              b.dim(), "D tensors");
  TORCH_CHECK(a.size(1) == b.size(0), "mat1 and mat2 shapes cannot be multiplied (", a.size(0), "x",
              a.size(1), " and ", b.size(0), "x", b.size(1), ")");
  TORCH_CHECK(a.dtype() == b.dtype(), "expected mat1 and mat2 to have the same dtype, but got ",
              a.dtype(), " and ", b.dtype());
}

at::Tensor product_of(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_dense(a) != is_dense(b),
                              "aten::mm on tpu takes one sparse matrix and one dense. Call "
                              "to_dense() on the other");
  check_factors(a, b);
  const bool is_left = !is_dense(a);
  const at::Tensor sparse = (is_left ? a : b).to_sparse();
  TORCH_CHECK(sparse.dense_dim() == 0, "addmm: scalar values expected, got ", sparse.dense_dim(),
              "D values");
  const at::Tensor indices = indices_of(sparse);
  const int64_t kept = is_left ? 0 : 1;
  const at::Tensor terms = sparse._values().unsqueeze(1) *
                           entries_at(is_left ? b : a.t(), indices.narrow(0, 1 - kept, 1));
  const at::Tensor sums = summed_by_row(indices[kept], terms, sparse.size(kept));
  return is_left ? sums : sums.t().contiguous();
}

// With a `beta` of zero, `self` is not read, so that its NaNs do not count.
at::Tensor combined(const at::Tensor& self, const c10::Scalar& beta, const at::Tensor& product,
                    const c10::Scalar& alpha) {
  const at::Tensor scaled = alpha.equal(1) ? product : product * alpha;
  return beta.equal(0) ? scaled : scaled.add(self.expand_as(product), beta);
}

at::Tensor addmm(const at::Tensor& self, const at::Tensor& a, const at::Tensor& b,
                 const c10::Scalar& beta, const c10::Scalar& alpha) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_dense(self),
                              "aten::addmm on tpu adds to a dense matrix. Call to_dense() on it");
  return combined(self, beta, product_of(a, b), alpha);
}

// The product only where `self` has entries.
at::Tensor sampled_addmm(const at::Tensor& self, const at::Tensor& a, const at::Tensor& b,
                         const c10::Scalar& beta, const c10::Scalar& alpha) {
  TORCH_CHECK_NOT_IMPLEMENTED(self.layout() == at::kSparseCsr && self.dim() == 2,
                              "aten::sparse_sampled_addmm on tpu takes one CSR matrix. Call it for "
                              "each of a batch");
  check_factors(a, b);
  TORCH_CHECK(self.size(0) == a.size(0) && self.size(1) == b.size(1), "sampled_addmm: sizes ",
              self.sizes(), " do not fit the product of ", a.sizes(), " and ", b.sizes());
  const at::Tensor indices = indices_of(self.to_sparse());
  const at::Tensor terms =
      entries_at(a, indices.narrow(0, 0, 1)) * entries_at(b.t(), indices.narrow(0, 1, 1));
  at::Tensor result = self.clone();
  result.values().copy_(combined(self.values(), beta, terms.sum(1), alpha));
  return result;
}

void implement(torch::Library& library) {
  library.impl("mm", product_of);
  library.impl("addmm", addmm);
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) { implement(m); }

TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, m) {
  implement(m);
  m.impl("sparse_sampled_addmm", sampled_addmm);
}

}  // namespace
}  // namespace systole::aten::sparse

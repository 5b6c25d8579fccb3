// Making sparse tensors, and moving between layouts.
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_embedding_bag_dense_backward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding_sparse_backward.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <set>

#include "aten/dispatch/kernel.h"
#include "aten/sparse/entries.h"

namespace systole::aten::sparse {
namespace {

using Names = std::set<std::string_view>;
using enum c10::DispatchKey;

template <c10::DispatchKey kKey>
void call_kernel_of(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(kKey, *stack);
}

// For ops whose kernel for the CPU only calls other ops, and so serves any device. A name stands
// for all its overloads and in-place forms, but for those in `own`.
template <c10::DispatchKey kKey>
void borrow(torch::Library& library, const Names& names, const Names& own = {}) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::")) continue;
    std::string_view base = std::string_view(name.name).substr(6);
    if (base.ends_with('_')) base.remove_suffix(1);
    if (!names.contains(base)) continue;
    const std::string full = c10::toString(name).substr(6);
    const auto op = dispatcher.findSchema(name);
    if (op && op->hasKernelForDispatchKey(kKey) && !own.contains(full))
      library.impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<call_kernel_of<kKey>>());
  }
}

// clang-format off
Names of_any_layout() {
  return {
      "_nnz", "_to_dense", "_to_sparse", "clone", "copy", "dense_dim", "empty", "empty_like",
      "resize_as_sparse", "sparse_dim", "sum", "values", "zero",
      // These map zero to zero, and so change only the values.
      "abs", "asin", "asinh", "atan", "atanh", "ceil", "deg2rad", "erf", "erfinv", "expm1", "floor",
      "frac", "isinf", "isnan", "isneginf", "isposinf", "log1p", "nan_to_num", "neg", "rad2deg",
      "relu", "round", "sgn", "sign", "signbit", "sin", "sinh", "sqrt", "tan", "tanh",
      "threshold_backward", "trunc"};
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  borrow<SparseCPU>(m, of_any_layout());
  borrow<SparseCPU>(m, {
      "_coalesced", "_dimI", "_dimV", "_indices", "_sparse_broadcast_to",
      "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors",
      "_to_sparse_csr", "_values", "add", "any", "cat", "copy_sparse_to_sparse", "div", "indices",
      "is_coalesced", "mul", "mv", "native_norm", "norm",
      "permute", "pow", "sparse_resize", "sparse_resize_and_clear", "sub", "unsqueeze", "zeros"},
      {"add.out", "mul.out"});
}
// clang-format on

at::Tensor add_compressed(const at::Tensor& self, const at::Tensor& other,
                          const c10::Scalar& alpha) {
  const bool is_dense = self.layout() == at::kStrided;
  TORCH_CHECK_NOT_IMPLEMENTED(
      other.layout() == at::kSparseCsr && (is_dense || self.is_sparse_csr()),
      "aten::add on tpu adds a CSR matrix to a dense or a CSR one. Convert "
      "the others with to_sparse_coo()");
  if (is_dense) return self.add(other.to_sparse(), alpha);
  return self.to_sparse().add(other.to_sparse(), alpha).to_sparse_csr();
}

TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, m) {
  borrow<SparseCsrCPU>(m, of_any_layout(), {"sum.dim_IntList"});
  borrow<SparseCsrCPU>(
      m, {"ccol_indices", "col_indices", "crow_indices", "resize", "row_indices", "sparse_mask"});
  m.impl("add.Tensor", add_compressed);
  m.impl("add_.Tensor",
         [](at::Tensor& self, const at::Tensor& other, const c10::Scalar& alpha) -> at::Tensor& {
           const at::Tensor sum = add_compressed(self, other, alpha);
           if (self.is_sparse_csr()) self.resize_as_sparse_(sum);
           return self.copy_(sum);
         });
}

at::Tensor compress_rows(const at::Tensor& rows, int64_t count, bool as_int32) {
  return at::searchsorted(rows.contiguous(), at::arange(count + 1, rows.options()), as_int32);
}

at::Tensor expand_rows(const at::Tensor& starts, const at::Tensor& columns, bool as_int32,
                       bool transposed) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      starts.dim() == 1, "tpu has no batches of compressed sparse matrices. Use the COO layout");
  const at::Tensor entries = at::arange(columns.numel(), starts.options());
  const at::Tensor rows = at::searchsorted(starts, entries, as_int32, /*right=*/true) - 1;
  const at::Tensor others = columns.to(rows.scalar_type());
  return transposed ? at::stack({others, rows}) : at::stack({rows, others});
}

at::Tensor bag_backward(const at::Tensor& grad, const at::Tensor& ids,
                        const at::Tensor& /*offsets*/, const at::Tensor& offset2bag,
                        const at::Tensor& sizes, const at::Tensor& winners, int64_t count,
                        bool by_frequency, int64_t mode, bool is_sparse,
                        const std::optional<at::Tensor>& scales, int64_t padding_id) {
  if (!is_sparse) {
    return at::_embedding_bag_dense_backward(grad, ids, offset2bag, sizes, winners, count,
                                             by_frequency, mode, scales, padding_id);
  }
  const at::Tensor rows = call_op("systole::embedding_bag_rows_backward",
                                  {grad, ids, offset2bag, sizes, mode, scales, padding_id})[0]
                              .toTensor();
  return at::embedding_sparse_backward(rows.to(grad.scalar_type()), ids.flatten(), count,
                                       padding_id, by_frequency);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  borrow<CPU>(m, {"_to_sparse", "_to_sparse_csr"});
  m.impl("_convert_indices_from_coo_to_csr", compress_rows);
  m.impl("_convert_indices_from_csr_to_coo", expand_rows);
  m.impl("_embedding_bag_backward", bag_backward);
}

}  // namespace
}  // namespace systole::aten::sparse

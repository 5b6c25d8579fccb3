#include "distributed/sparse.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <bit>

namespace systole::distributed {
namespace {

at::Tensor gathered(Context context, const at::Tensor& part) {
  at::Tensor all = part.new_empty(with(part.sizes().vec(), 0, context.size() * part.size(0)));
  all_gather(context, all, part)->deliver();
  return all;
}

void as_if_dense(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse1, *stack);
}

TORCH_LIBRARY_IMPL(c10d, SparsePrivateUse1, m) {
  m.impl("allreduce_", torch::CppFunction::makeFromBoxedFunction<as_if_dense>());
}

}  // namespace

void all_reduce_sparse(Context context, const at::Tensor& tensor, const c10d::ReduceOp& op) {
  TORCH_CHECK_VALUE(op == c10d::ReduceOp::SUM,
                    "tpu_dist can only sum sparse tensors. Call to_dense() for another reduction");
  const at::NoGradGuard no_grad;
  const auto on_device = [&](const Dims& numbers) {
    return at::tensor(numbers, at::TensorOptions(at::kCPU).dtype(at::kLong)).to(tensor.device());
  };
  const at::Tensor counts = gathered(context, on_device({tensor._nnz()})).cpu();
  // A power of two, so that few sizes of the collective are ever compiled.
  const auto room = static_cast<int64_t>(std::bit_ceil<uint64_t>(counts.max().item<int64_t>()));
  Dims used;
  for (int64_t rank = 0; rank < context.size(); ++rank)
    std::ranges::copy(range(rank * room, rank * room + counts[rank].item<int64_t>()),
                      std::back_inserter(used));
  const at::Tensor kept = on_device(used);
  const auto of_all = [&](const at::Tensor& entries) {
    const Dims edges = with(Dims(2 * entries.dim()), 2 * entries.dim() - 1, room - tensor._nnz());
    return gathered(context, at::constant_pad_nd(entries, edges)).index_select(0, kept);
  };
  const at::Tensor indices = of_all(tensor._indices().t()).t(), values = of_all(tensor._values());
  tensor.copy_(at::_sparse_coo_tensor_unsafe(indices, values, tensor.sizes(), tensor.options()));
}

}  // namespace systole::distributed

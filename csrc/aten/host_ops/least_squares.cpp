// Least squares, whose residuals have a size that depends on the rank. The host reads it.
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "aten/dispatch/kernel.h"

namespace systole::aten {
namespace {

std::tuple<at::Tensor&, at::Tensor&, at::Tensor&, at::Tensor&> lstsq(
    const at::Tensor& a, const at::Tensor& b, std::optional<double> rcond,
    std::optional<std::string_view> driver, at::Tensor& solution, at::Tensor& residuals,
    at::Tensor& rank, at::Tensor& singular_values) {
  torch::jit::Stack results = call_op("systole::lstsq", {a, b, rcond, driver});
  const at::Tensor &errors = results[1].toTensor(), &ranks = results[2].toTensor();
  if (errors.numel() > 0 && ranks.numel() > 0 && ranks.ne(a.size(-1)).any().item<bool>()) {
    results[1] = errors.new_empty({0});
  }
  const std::array outs{&solution, &residuals, &rank, &singular_values};
  for (size_t i = 0; i < outs.size(); ++i) {
    const at::Tensor& result = results[i].toTensor();
    TORCH_CHECK(outs[i]->device() == a.device() &&
                    c10::canCast(result.scalar_type(), outs[i]->scalar_type()),
                "linalg.lstsq: cannot write a result of ", result.scalar_type(), " on ", a.device(),
                " to a tensor of ", outs[i]->scalar_type(), " on ", outs[i]->device());
    if (at::native::resize_output(*outs[i], result.sizes()) && outs[i] == &solution &&
        result.dim() == a.dim()) {
      // LAPACK leaves a matrix of solutions in columns.
      Dims sizes = result.sizes().vec();
      std::swap(sizes.end()[-1], sizes.end()[-2]);
      solution.resize_(sizes).transpose_(-1, -2);
    }
    outs[i]->copy_(result);
  }
  return {solution, residuals, rank, singular_values};
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("linalg_lstsq.out", lstsq); }

}  // namespace
}  // namespace systole::aten

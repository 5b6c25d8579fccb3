// Ops that need a decision on the host before or after their lowering runs.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "aten/dispatch/kernel.h"

namespace systole::aten {
namespace {

// The length is a shape, but the start and the step stay out of the key.
at::Tensor& arange(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step,
                   at::Tensor& out) {
  TORCH_CHECK_NOT_IMPLEMENTED(out.scalar_type() != at::kBool && !out.is_complex(),
                              "\"arange\" not implemented for '", out.scalar_type(), "'");
  const int64_t size = out.scalar_type() == at::kLong
                           ? at::native::compute_arange_size<int64_t>(start, end, step)
                           : at::native::compute_arange_size<double>(start, end, step);
  if (out.numel() != size) at::native::resize_output(out, {size});
  call_op("systole::arange_", {out, start, step});
  return out;
}

// Least squares, whose residuals have a size that depends on the rank. The host reads it.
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

// `sdpa_kernel(SDPBackend.MATH)` is how a user asks for a second derivative.
bool allows_fused_attention() {
  const at::Context& context = at::globalContext();
  return context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
         context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP();
}

// The fused op has no rules for torch.func's transforms or for forward-mode derivatives.
bool is_transformed(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::FuncTorchBatched) ||
         tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) ||
         tensor._fw_grad(0).defined();
}

// Whatever is irregular takes PyTorch's own path, which also has the error messages. Under
// torch.compile the sizes may be symbolic.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> /*scale*/, bool enable_gqa) {
  const auto regular = [&](const at::Tensor& tensor) {
    return !tensor.is_nested() && !is_transformed(tensor) && tensor.dim() == 4 &&
           tensor.sym_numel() > 0 && tensor.is_floating_point() &&
           tensor.sym_size(0) == query.sym_size(0);
  };
  const auto mask_fits = [&] {
    const std::array scores{query.sym_size(0), query.sym_size(1), query.sym_size(2),
                            key.sym_size(2)};
    return !is_causal && !is_transformed(*mask) && at::is_expandable_to(mask->sym_sizes(), scores);
  };
  const bool fused = allows_fused_attention() && regular(query) && regular(key) && regular(value) &&
                     query.sym_size(3) == key.sym_size(3) && key.sym_size(1) == value.sym_size(1) &&
                     key.sym_size(2) == value.sym_size(2) &&
                     (enable_gqa ? query.sym_size(1) % key.sym_size(1) == 0
                                 : query.sym_size(1) == key.sym_size(1)) &&
                     (!mask || !mask->defined() || mask_fits()) && dropout >= 0 && dropout < 1;
  return static_cast<int64_t>(fused ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("arange.start_out", arange);
  m.impl("linalg_lstsq.out", lstsq);
  m.impl("_fused_sdp_choice", choose_attention);
}

const at::native::RegisterPRIVATEUSE1Dispatch<decltype(at::native::_fused_sdp_choice_stub)>
    attention_choice(at::native::_fused_sdp_choice_stub, choose_attention);

}  // namespace
}  // namespace systole::aten

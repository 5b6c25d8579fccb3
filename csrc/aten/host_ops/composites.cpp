// Ops that need a decision on the host before their lowering can run.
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
  m.impl("_fused_sdp_choice", choose_attention);
}

const at::native::RegisterPRIVATEUSE1Dispatch<decltype(at::native::_fused_sdp_choice_stub)>
    attention_choice(at::native::_fused_sdp_choice_stub, choose_attention);

}  // namespace
}  // namespace systole::aten

// Ops that PyTorch offers to every device, but whose code reads a tensor through its pointer.
// Ours point to nothing, so these would crash.
#include <ATen/NestedTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/native_batch_norm.h>
#include <torch/library.h>

#include "aten/device/common.h"

namespace systole::aten {
namespace {

void refuse(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              " reads the host's memory, so it cannot run on tpu. Move its "
                              "tensors to the CPU");
}

// For an op that reads only its second argument on the host, such as a list of sizes.
void check_second_argument(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  TORCH_CHECK(!on_tpu(torch::jit::last(*stack, formals.size())[1].toTensor()), op.operator_name(),
              " needs ", formals[1].name(), " on the CPU, but it is on tpu");
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

void check_shape_argument(torch::Library& library) {
  library.impl("_reshape_from_tensor",
               torch::CppFunction::makeFromBoxedFunction<check_second_argument>());
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> batch_norm_no_update(
    const at::Tensor& input, const std::optional<at::Tensor>& weight,
    const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& mean,
    const std::optional<at::Tensor>& variance, double momentum, double eps) {
  return std::tuple_cat(
      at::native_batch_norm(input, weight, bias, mean, variance, false, momentum, eps),
      std::tuple(input.new_empty({0}, at::kByte)));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"choose_qparams_optimized",
                           "_rowwise_prune",
                           "_saturate_weight_to_fp16",
                           "_sobol_engine_draw",
                           "_sobol_engine_ff_",
                           "_sobol_engine_scramble_",
                           "_sobol_engine_initialize_state_",
                           "_grid_sampler_2d_cpu_fallback",
                           "_grid_sampler_2d_cpu_fallback_backward",
                           "fbgemm_linear_quantize_weight",
                           "fbgemm_pack_gemm_matrix_fp16",
                           "fbgemm_pack_quantized_matrix",
                           "fbgemm_pack_quantized_matrix.KN",
                           "fbgemm_linear_fp16_weight",
                           "fbgemm_linear_fp16_weight.out",
                           "fbgemm_linear_fp16_weight_fp32_activation",
                           "fbgemm_linear_fp16_weight_fp32_activation.out",
                           "fbgemm_linear_int8_weight",
                           "fbgemm_linear_int8_weight_fp32_activation",
                           "mkldnn_convolution"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse>());
  }
  check_shape_argument(m);
  m.impl("_batch_norm_no_update", batch_norm_no_update);
}

// Autograd has to see the parts of that op.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { check_shape_argument(m); }

// Autograd asks for a nested tensor's sizes in a place where an exception aborts the process.
TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, m) {
  using at::native::get_nested_tensor_impl;
  m.impl("_nested_tensor_size",
         [](const at::Tensor& self) { return get_nested_tensor_impl(self)->get_nested_sizes(); });
  m.impl("_nested_tensor_strides",
         [](const at::Tensor& self) { return get_nested_tensor_impl(self)->get_nested_strides(); });
  m.impl("_nested_tensor_storage_offsets", [](const at::Tensor& self) {
    return get_nested_tensor_impl(self)->get_storage_offsets();
  });
}

}  // namespace
}  // namespace systole::aten

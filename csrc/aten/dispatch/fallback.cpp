#include "aten/dispatch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <torch/library.h>

#include "aten/device/generator.h"
#include "aten/device/op_scope.h"
#include "aten/dispatch/signature.h"
#include "base/invariant.h"

namespace systole::aten {
namespace {

bool is_written(const c10::Argument& argument) {
  // Batch normalisation updates these without saying so in its schema.
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name() == "running_mean" || argument.name() == "running_var";
}

c10::Device device_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> device, other;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice() && arguments[i].toDevice().type() == kTpu && !device)
      device = arguments[i].toDevice();
    map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      if (on_tpu(tensor) && !device) device = tensor.device();
      const bool is_number =
          tensor.is_cpu() && tensor.dim() == 0 && !is_written(op.schema().arguments()[i]);
      if (tensor.device() != device && !is_number) other = tensor.device();
      return tensor;
    });
  }
  if (other) raise_mixed_devices(c10::toString(op.operator_name()), device.value_or(kTpu), *other);
  return torch_device(device_at(device ? device->index() : c10::DeviceIndex{-1}));
}

// Keeps the strides of a result, which some ops promise.
at::Tensor to_device(const at::Tensor& tensor, c10::Device device) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      tensor.layout() == at::kStrided && !tensor.is_quantized(),
      "tpu lacks this op, whose result is sparse or quantized. Run it on the CPU");
  return tensor.to(device);
}

void fall_back_unlowered(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const OpScope scope;
  execute::Device& device =
      device_at(device_of(op, torch::jit::last(*stack, op.schema().arguments().size())).index());
  fall_back(op, *stack, "it has no lowering");
  scope.finish(device);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back_unlowered>());
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.operator_name(),
      " cannot run on tpu for a sparse, quantized or strided nested tensor. Use to_dense(), "
      "torchao or layout=torch.jagged, or keep this tensor on the CPU");
}

[[maybe_unused]] const bool layouts_refused = [] {
  using enum c10::DispatchKey;
  for (c10::DispatchKey key :
       {SparsePrivateUse1, SparseCsrPrivateUse1, QuantizedPrivateUse1, NestedTensorPrivateUse1}) {
    auto& library = *new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
    library.fallback(torch::CppFunction::makeFromBoxedFunction<refuse_layout>());
  }
  return true;
}();

bool is_first_fallback(const std::string& op) {
  static auto& mutex = *new std::mutex;
  static auto& seen = *new std::unordered_set<std::string>;
  const std::lock_guard lock(mutex);
  return seen.insert(op).second;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> convolution_backward(
    const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  const int64_t channels = grad.size(1);
  return at::convolution_backward(grad, input, weight, at::IntArrayRef(channels), stride, padding,
                                  dilation, transposed, output_padding, groups, wanted);
}

}  // namespace

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack& stack, const std::string& reason,
               bool is_broken) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = c10::toString(op.operator_name());
  TORCH_CHECK_NOT_IMPLEMENTED(trace::context.capture == nullptr, name,
                              " cannot be part of a program, because ", reason);
  const torch::jit::Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  const c10::Device device = device_of(op, arguments);
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), name,
                              " cannot run on tpu, because ", reason,
                              ", and it has no CPU kernel either");

  std::vector<std::pair<at::Tensor, at::Tensor>> copies, written;
  torch::jit::Stack host;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& formal = schema.arguments()[i];
    TORCH_CHECK_NOT_IMPLEMENTED(
        formal.alias_info() == nullptr || formal.alias_info()->isWrite(), name,
        " returns a view, which the tpu device cannot make. Move the tensor to the CPU first");
    if (arguments[i].isDevice()) {
      host.emplace_back(c10::Device(at::kCPU));
    } else if (*formal.type() == *c10::OptionalType::create(c10::GeneratorType::get())) {
      const uint64_t key =
          next_random_key(arguments[i].toOptional<at::Generator>(), device_at(device.index()));
      host.emplace_back(at::detail::createCPUGenerator(key));
    } else {
      host.push_back(map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        // A tensor that is passed twice stays one tensor.
        auto copy = std::ranges::find_if(
            copies, [&](const auto& pair) { return pair.first.is_same(tensor); });
        if (copy == copies.end()) copy = copies.emplace(copy, tensor, tensor.cpu());
        if (is_written(formal)) {
          at::assert_no_internal_overlap(tensor);
          written.push_back(*copy);
        }
        return copy->second;
      }));
    }
  }
  const observe::Time start = observe::now();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &host);
  if (is_broken) raise(internal_error("the lowering of " + name, reason));
  report_fallback(name, reason);

  for (const auto& [tensor, copy] : written) {
    if (tensor.sizes() != copy.sizes()) {
      tensor.resize_(copy.sizes());
      if (copy.is_non_overlapping_and_dense())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(copy.sizes(), copy.strides());
    }
    tensor.copy_(copy);
  }
  for (const c10::IValue& result : host) {
    stack.push_back(map_tensors(result, [&](const at::Tensor& tensor) {
      const auto origin = std::ranges::find_if(
          written, [&](const auto& pair) { return pair.second.is_same(tensor); });
      return origin != written.end() ? origin->first : to_device(tensor, device);
    }));
  }
  notify(&observe::Listener::ran_on_cpu, name, observe::seconds_since(start));
}

void report_fallback(const std::string& op, const std::string& reason) {
  const trace::FallbackPolicy policy = settings().fallback;
  notify(&observe::Listener::fell_back, op, reason, policy != trace::FallbackPolicy::error);
  TORCH_CHECK_NOT_IMPLEMENTED(policy != trace::FallbackPolicy::error, op,
                              " cannot run on tpu, because ", reason,
                              ", and TORCH_TPU_FALLBACK=error forbids running it on the CPU. Set "
                              "it to warn, or move the tensors to the CPU");
  if (is_first_fallback(op) && policy == trace::FallbackPolicy::warn) {
    TORCH_WARN(op, " falls back to the CPU, because ", reason,
               ". It copies its tensors and waits. torch.tpu.metrics() counts fallbacks, and "
               "TORCH_TPU_FALLBACK=error or silent changes this warning.");
  }
}

void register_cpu_convolutions() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  library.impl("convolution_overrideable", at::convolution_symint);
  library.impl("convolution_backward_overrideable", convolution_backward);
}

}  // namespace systole::aten

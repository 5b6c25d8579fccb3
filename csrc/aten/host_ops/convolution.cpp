#include "aten/host_ops/convolution.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <torch/library.h>

namespace systole::aten {
namespace {

std::tuple<at::Tensor, at::Tensor, at::Tensor> convolution_backward(
    const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  const int64_t channels = grad.size(1);
  return at::convolution_backward(grad, input, weight, at::IntArrayRef(channels), stride, padding,
                                  dilation, transposed, output_padding, groups, wanted);
}

}  // namespace

void register_cpu_convolutions() {
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  library.impl("convolution_overrideable", at::convolution_symint);
  library.impl("convolution_backward_overrideable", convolution_backward);
}

}  // namespace systole::aten

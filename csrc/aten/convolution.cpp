// PyTorch's CPU kernels for these two ops only raise "not implemented". With real ones, a
// convolution that we refuse falls back, or raises the CPU's own error, like any other op.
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

TORCH_LIBRARY_IMPL(aten, CPU, m) {
  m.impl("convolution_overrideable", at::convolution_symint);
  m.impl("convolution_backward_overrideable", convolution_backward);
}

}  // namespace
}  // namespace systole::aten

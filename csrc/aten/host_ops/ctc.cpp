// CTC's lengths come as lists that differ in each batch. As a tensor, they stay out of the key.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "aten/dispatch/kernel.h"

namespace systole::aten {
namespace {

struct Lengths {
  // [2, batch], on the device: of the inputs, then of the targets.
  at::Tensor both;
  // No target is longer.
  int64_t bound;
};

Lengths upload_lengths(const at::Tensor& log_probs, const at::Tensor& targets,
                       c10::IntArrayRef input_lengths, c10::IntArrayRef target_lengths) {
  TORCH_CHECK(log_probs.numel() > 0, "log_probs tensor must not be empty");
  TORCH_CHECK(log_probs.dim() == 3, "ctc_loss: log_probs must have 3 dimensions");
  const int64_t batch = log_probs.size(1);
  TORCH_CHECK(std::ssize(input_lengths) == batch, "input_lengths must be of size batch_size");
  TORCH_CHECK(std::ssize(target_lengths) == batch, "target_lengths must be of size batch_size");
  const bool padded = targets.dim() == 2;
  TORCH_CHECK(padded ? targets.size(0) == batch : targets.dim() == 1,
              "ctc_loss: targets must be concatenated, or have a row for each input");
  const at::Tensor both = at::empty({2, batch}, at::kInt);
  auto* numbers = both.mutable_data_ptr<int32_t>();
  int64_t total = 0, longest = 0;
  for (int64_t i = 0; i < batch; ++i) {
    const int64_t steps = input_lengths[i], labels = target_lengths[i];
    TORCH_CHECK(steps >= 0 && steps <= log_probs.size(0), "Expected input_lengths to lie in [0, ",
                log_probs.size(0), "], but got value ", steps);
    TORCH_CHECK(labels >= 0 && labels <= targets.size(-1), "Expected target_lengths to lie in [0, ",
                targets.size(-1), "], but got value ", labels);
    numbers[i] = static_cast<int32_t>(steps);
    numbers[batch + i] = static_cast<int32_t>(labels);
    total += labels;
    longest = std::max(longest, labels);
  }
  TORCH_CHECK(padded || total == targets.numel(), "Expected ", total,
              " concatenated targets, but got ", targets.numel());
  return {both.to(log_probs.device()), padded ? targets.size(1) : longest};
}

std::vector<int64_t> to_list(const at::Tensor& lengths) {
  TORCH_CHECK(c10::isIntegralType(lengths.scalar_type(), false), "lengths must be integral");
  const at::Tensor host = lengths.to(at::kCPU, at::kLong).contiguous();
  return {host.const_data_ptr<int64_t>(), host.const_data_ptr<int64_t>() + host.numel()};
}

std::tuple<at::Tensor, at::Tensor> ctc_loss(const at::Tensor& log_probs, const at::Tensor& targets,
                                            c10::IntArrayRef input_lengths,
                                            c10::IntArrayRef target_lengths, int64_t blank,
                                            bool /*zero_infinity*/) {
  const auto [lengths, bound] = upload_lengths(log_probs, targets, input_lengths, target_lengths);
  TORCH_CHECK(blank >= 0 && blank < log_probs.size(2), "blank must be in label range");
  const auto results = call_op("systole::ctc_loss", {log_probs, targets, lengths, bound, blank});
  return {results[0].toTensor(), results[1].toTensor()};
}

at::Tensor ctc_loss_backward(const at::Tensor& grad, const at::Tensor& log_probs,
                             const at::Tensor& targets, c10::IntArrayRef input_lengths,
                             c10::IntArrayRef target_lengths, const at::Tensor& losses,
                             const at::Tensor& log_alpha, int64_t blank, bool zero_infinity) {
  const auto [lengths, bound] = upload_lengths(log_probs, targets, input_lengths, target_lengths);
  return call_op("systole::ctc_loss_backward", {grad, log_probs, targets, lengths, bound, blank,
                                                losses, log_alpha, zero_infinity})[0]
      .toTensor();
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  using at::Tensor;
  m.impl("_ctc_loss", ctc_loss);
  m.impl("_ctc_loss_backward", ctc_loss_backward);
  m.impl("_ctc_loss.Tensor", [](const Tensor& log_probs, const Tensor& targets, const Tensor& steps,
                                const Tensor& labels, int64_t blank, bool zero_infinity) {
    return ctc_loss(log_probs, targets, to_list(steps), to_list(labels), blank, zero_infinity);
  });
  m.impl("_ctc_loss_backward.Tensor",
         [](const Tensor& grad, const Tensor& log_probs, const Tensor& targets, const Tensor& steps,
            const Tensor& labels, const Tensor& losses, const Tensor& log_alpha, int64_t blank,
            bool zero_infinity) {
           return ctc_loss_backward(grad, log_probs, targets, to_list(steps), to_list(labels),
                                    losses, log_alpha, blank, zero_infinity);
         });
}

}  // namespace
}  // namespace systole::aten

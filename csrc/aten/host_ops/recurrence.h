#pragma once

#include <ATen/core/Tensor.h>

namespace systole::aten {

// One direction of one layer of an RNN, a GRU or an LSTM.
struct Recurrence {
  // The name of PyTorch's op: "lstm", "gru", "rnn_tanh" or "rnn_relu".
  std::string kind;
  bool reverse = false;
  // Of a packed sequence: its rows at each step, on the CPU and as int32 on the device.
  at::Tensor batch_sizes, device_batch_sizes;

  // The places of its operands. The cell, the biases and the projection may be undefined.
  enum Operand : uint8_t {
    kInput,
    kHidden,
    kCell,
    kInputWeight,
    kHiddenWeight,
    kInputBias,
    kHiddenBias,
    kProjection,
    kOperandCount
  };

  // Returns the last state and then the outputs, which autograd can differentiate.
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& operands) const;
};

// Whether the tensor needs ops that have rules for it: it is under vmap or another of torch.func's
// transforms, has a forward-mode derivative, or is of a subclass that intercepts ops.
bool needs_plain_ops(const at::Tensor& tensor);

}  // namespace systole::aten

// The gates of LSTM and GRU cells. PyTorch does the matmuls and the loop over time.
#include "lowering/core/lowering.h"

namespace systole::lowering {
namespace {

template <size_t kCount>
std::array<Value, kCount> gates(const Value& all, int64_t width) {
  require(all.rank() == 2 && all.size(1) == static_cast<int64_t>(kCount) * width,
          "the gates do not fit the state");
  std::array<Value, kCount> parts;
  for (int64_t i = 0; i < std::ssize(parts); ++i) parts[i] = narrow(all, 1, i * width, width);
  return parts;
}

Value biased(const Tensor& x, const Tensor& bias, const Tensor& state) {
  common_float({x, bias, state});
  require(x.size(0) == state.size(0), "the input and the state have different batches");
  return bias.defined() ? widen(x) + widen(bias) : widen(x);
}

Values narrowed(DType dtype, Values values) {
  for (Value& value : values) value = value.defined() ? value.to(dtype) : value;
  return values;
}

Values lstm_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& cell,
                 const Tensor& input_bias, const Tensor& hidden_bias) {
  const auto raw = gates<4>(
      biased(from_input, input_bias, cell) + biased(from_hidden, hidden_bias, cell), cell.size(1));
  const Value in = logistic(raw[0]), forget = logistic(raw[1]), fresh = tanh(raw[2]),
              out = logistic(raw[3]);
  const Value next = forget * widen(cell) + in * fresh;
  return narrowed(cell.dtype(), {out * tanh(next), next, concatenate({in, forget, fresh, out}, 1)});
}

Values lstm_cell_backward(const Tensor& grad_hidden, const Tensor& grad_cell, const Tensor& cell,
                          const Tensor& next, const Tensor& workspace, bool has_bias) {
  const auto [in, forget, fresh, out] = gates<4>(widen(workspace), cell.size(1));
  const auto given = [&](const Tensor& grad) {
    return grad.defined() ? widen(grad) : zeros_like(widen(cell));
  };
  const Value squashed = tanh(widen(next)), h = given(grad_hidden);
  const Value c = h * out * (1 - squashed * squashed) + given(grad_cell);
  const Value all = concatenate({c * fresh * in * (1 - in), c * widen(cell) * forget * (1 - forget),
                                 c * in * (1 - fresh * fresh), h * squashed * out * (1 - out)},
                                1);
  return narrowed(cell.dtype(), {all, c * forget, has_bias ? sum(all, {0}) : Value()});
}

Values gru_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& hidden,
                const Tensor& input_bias, const Tensor& hidden_bias) {
  const auto x = gates<3>(biased(from_input, input_bias, hidden), hidden.size(1));
  const auto h = gates<3>(biased(from_hidden, hidden_bias, hidden), hidden.size(1));
  const Value reset = logistic(x[0] + h[0]), keep = logistic(x[1] + h[1]),
              fresh = tanh(x[2] + reset * h[2]);
  return narrowed(hidden.dtype(), {fresh + keep * (widen(hidden) - fresh),
                                   concatenate({reset, keep, fresh, widen(hidden), h[2]}, 1)});
}

Values gru_cell_backward(const Tensor& grad, const Tensor& workspace, bool has_bias) {
  const auto [reset, keep, fresh, hidden, recalled] = gates<5>(widen(workspace), grad.size(1));
  const Value g = widen(grad), by_fresh = g * (1 - keep) * (1 - fresh * fresh);
  const Value by_reset = by_fresh * recalled * reset * (1 - reset),
              by_keep = g * (hidden - fresh) * keep * (1 - keep);
  const Value x = concatenate({by_reset, by_keep, by_fresh}, 1),
              h = concatenate({by_reset, by_keep, by_fresh * reset}, 1);
  return narrowed(grad.dtype(), {x, h, g * keep, has_bias ? sum(x, {0}) : Value(),
                                 has_bias ? sum(h, {0}) : Value()});
}

const Lowerings lowerings{
    {"_thnn_fused_lstm_cell", lstm_cell},
    {"_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward},
    {"_thnn_fused_gru_cell", gru_cell},
    {"_thnn_fused_gru_cell_backward", gru_cell_backward},
};

}  // namespace
}  // namespace systole::lowering

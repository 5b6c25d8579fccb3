// The gates of LSTM and GRU cells. PyTorch does the matmuls.
#include "lowering/core/lowering.h"
#include "lowering/nn/gates.h"

namespace systole::lowering {
namespace {

Value fitting(const Value& all, int64_t count, const Value& state) {
  require(all.rank() == 2 && all.size(1) == count * state.size(1),
          "the gates do not fit the state");
  return all;
}

Value biased(const Tensor& x, const Tensor& bias, int64_t count, const Tensor& state) {
  common_float({x, bias, state});
  require(x.size(0) == state.size(0), "the input and the state have different batches");
  return fitting(bias.defined() ? widen(x) + widen(bias) : widen(x), count, state);
}

Values narrowed(DType dtype, Values values) {
  for (Value& value : values) value = value.defined() ? value.to(dtype) : value;
  return values;
}

Values lstm_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& cell,
                 const Tensor& input_bias, const Tensor& hidden_bias) {
  const Value x = biased(from_input, input_bias, 4, cell);
  const auto gates = LstmGates::of(x + biased(from_hidden, hidden_bias, 4, cell));
  const Value next = gates.next_cell(widen(cell));
  return narrowed(cell.dtype(), {gates.next_hidden(next), next,
                                 concatenate({gates.in, gates.forget, gates.fresh, gates.out}, 1)});
}

Values lstm_cell_backward(const Tensor& grad_hidden, const Tensor& grad_cell, const Tensor& cell,
                          const Tensor& next, const Tensor& workspace, bool has_bias) {
  const auto [in, forget, fresh, out] = split_features<4>(fitting(widen(workspace), 4, cell));
  const auto given = [&](const Tensor& grad) {
    return grad.defined() ? widen(grad) : zeros_like(widen(cell));
  };
  const auto [by_sums, by_cell] = LstmGates{in, forget, fresh, out}.backward(
      given(grad_hidden), given(grad_cell), widen(cell), widen(next));
  const Value all = concatenate(by_sums, 1);
  return narrowed(cell.dtype(), {all, by_cell, has_bias ? sum(all, {0}) : Value()});
}

Values gru_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& hidden,
                const Tensor& input_bias, const Tensor& hidden_bias) {
  const Value x = biased(from_input, input_bias, 3, hidden);
  const auto [sums, recalled] = GruGates::add_up(x, biased(from_hidden, hidden_bias, 3, hidden));
  const auto gates = GruGates::of(sums, recalled);
  return narrowed(
      hidden.dtype(),
      {gates.next_hidden(widen(hidden)),
       concatenate({gates.reset, gates.keep, gates.fresh, widen(hidden), recalled}, 1)});
}

Values gru_cell_backward(const Tensor& grad, const Tensor& workspace, bool has_bias) {
  const auto [reset, keep, fresh, hidden, recalled] =
      split_features<5>(fitting(widen(workspace), 5, grad));
  const auto parts = GruGates{reset, keep, fresh, recalled}.backward(widen(grad), hidden);
  const Value x = concatenate(parts[0], 1), h = concatenate(parts[1], 1);
  return narrowed(grad.dtype(), {x, h, widen(grad) * keep, has_bias ? sum(x, {0}) : Value(),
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

// One direction of one layer of an RNN, a GRU or an LSTM, as a loop over time. The products that
// can take all steps at once are left to aten/host_ops/recurrence.cpp, and the sizes
// have been checked.
//
// A sequence is [time, batch, features], or packed as [rows, features] with `batch_sizes` rows for
// each step. The state is the hidden state and, in an LSTM, the cell.
#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/linalg/matmul.h"
#include "lowering/nn/gates.h"

namespace systole::lowering {
namespace {

// The rows of one step. Their values are in the opmath dtype.
struct Step {
  Value read(const Value& sequence) const {
    Value rows = dynamic_narrow(sequence, 0, start, is_packed() ? batch : 1);
    rows = is_packed() ? dynamic_narrow(pad_dim(rows, 0, 0, 0, batch), 0, shift, batch)
                       : squeeze(rows, 0);
    return bitcast(rows, dtype).to(opmath(dtype));
  }

  Value write(const Value& sequence, const Value& values) const {
    Value rows = bitcast(values.to(dtype), sequence.dtype());
    const Value zero = scalar(i32, 0);
    if (!is_packed())
      return dynamic_update_slice(sequence, unsqueeze(rows, 0), {start, zero, zero});
    rows = dynamic_narrow(pad_dim(rows, 0, 0, batch, 0), 0, batch - shift, batch);
    const Value row = iota(rows.dims(), 0) - shift;
    rows = select((row >= 0) & (row < count), rows, dynamic_narrow(sequence, 0, start, batch));
    return dynamic_update_slice(sequence, rows, {start, zero});
  }

  // A sequence that has no element at this step keeps its state.
  Value advanced(const Value& old, const Value& next) const {
    return is_packed() ? select(iota(old.dims(), 0) < count, next, old) : next;
  }

  bool is_packed() const { return count.defined(); }

  DType dtype;
  int64_t batch;
  Value start;
  // A packed step has `count` rows, which lie `shift` rows into the `batch` that are read. They
  // are shifted only where those would pass the end of the array.
  Value count, shift;
};

// The state that a step leaves, and its rows of each sequence that the loop makes.
struct Made {
  Values state, rows;
};
using StepBody = std::function<Made(const Step&, const Values& state)>;

// Returns the last state and then the new sequences, which are as long as `like` and have `widths`.
Values over_time(const Value& like, const Value& batch_sizes, bool reverse, const Tensors& state,
                 const Dims& widths, const StepBody& body) {
  const DType dtype = like.dtype();
  const int64_t length = (batch_sizes.defined() ? batch_sizes : like).size(0);
  const int64_t batch = state[0].size(0), parts = std::ssize(state);
  Values carried;
  for (const Tensor& part : state) carried.push_back(widen(part));
  for (int64_t width : widths) {
    carried.push_back(zeros(with(like.dims(), like.rank() - 1, width),
                            forms().dtype_for_partial_write(dtype, INT64_MAX)));
  }
  // The edge of the packed rows that have had their turn.
  carried.push_back(scalar(i32, reverse ? like.size(0) : 0));

  carried = for_loop(length, carried, [&](const Value& round, Values now) {
    Step step{dtype, batch, reverse ? length - round - 1 : round};
    if (batch_sizes.defined()) {
      step.count = reshape(dynamic_narrow(batch_sizes, 0, step.start, 1), {});
      const Value first = reverse ? now.back() - step.count : now.back();
      now.back() = reverse ? first : first + step.count;
      step.start = minimum(first, scalar(i32, like.size(0)) - batch);
      step.shift = first - step.start;
    }
    const Made made = body(step, {now.begin(), now.begin() + parts});
    for (int64_t i = 0; i < parts; ++i) now[i] = step.advanced(now[i], made.state[i]);
    for (size_t i = 0; i < widths.size(); ++i)
      now[parts + i] = step.write(now[parts + i], made.rows[i]);
    return now;
  });
  carried.pop_back();
  for (int64_t i = 0; i < std::ssize(carried); ++i)
    carried[i] = i < parts ? carried[i].to(dtype) : bitcast(carried[i], dtype);
  return carried;
}

Value times(const Value& rows, const Value& matrix) {
  return matmul(rows.to(matrix.dtype()), matrix);
}

Value times_transposed(const Value& rows, const Value& matrix) {
  return contract(rows.to(matrix.dtype()), matrix, {{1}, {1}});
}

Value side_by_side(Values gates) {
  for (Value& gate : gates) gate = materialized(gate);
  return materialized(concatenate(gates, 1));
}

// Returns the last state and the outputs. With `saves`, these follow for each step: the hidden
// state that it started from, its gates' sums, and an LSTM's old cell or what a GRU recalled.
Values recurrence(const Tensor& from_input, const Tensors& state, const Tensor& weight,
                  const Tensor& bias, const Tensor& projection, const Tensor& batch_sizes,
                  const std::string& kind, bool reverse, bool saves) {
  Dims widths{state[0].size(1)};
  if (saves) widths.insert(widths.end(), {state[0].size(1), weight.size(0)});
  if (saves && (kind == "lstm" || kind == "gru")) widths.push_back(state.back().size(1));

  const auto body = [&](const Step& step, const Values& now) -> Made {
    const Value x = step.read(from_input), product = times_transposed(now[0], weight);
    const Value h = bias.defined() ? product + widen(bias) : product;
    if (kind == "gru") {
      const auto [sums, recalled] = GruGates::add_up(x, h);
      const Value whole = materialized(sums);
      const Value next = materialized(GruGates::of(whole, recalled).next_hidden(now[0]));
      return {{next}, {next, now[0], whole, recalled}};
    }
    const Value sums = materialized(x + h);
    if (kind == "lstm") {
      const auto gates = LstmGates::of(sums);
      const Value cell = materialized(gates.next_cell(now[1]));
      Value next = materialized(gates.next_hidden(cell));
      if (projection.defined()) next = times_transposed(next, projection);
      return {{next, cell}, {next, now[0], sums, now[1]}};
    }
    const Value next = materialized(kind == "rnn_tanh" ? tanh(sums) : maximum(sums, 0));
    return {{next}, {next, now[0], sums}};
  };
  return over_time(from_input, batch_sizes, reverse, state, widths, body);
}

// Returns the gradients of the first state and of `from_input`. For a GRU, that of the hidden
// state's product follows. For a projection, that of its result does, and then its operand.
Values recurrence_backward(const Tensor& by_output, const Tensors& by_state, const Tensors& saved,
                           const Tensor& weight, const Tensor& projection,
                           const Tensor& batch_sizes, const std::string& kind, bool reverse) {
  Dims widths{weight.size(0)};
  if (kind == "gru") widths.push_back(weight.size(0));
  if (projection.defined()) widths = join(widths, projection.dims());

  const auto body = [&](const Step& step, const Values& now) -> Made {
    const Value grad = now[0] + step.read(by_output), sums = materialized(step.read(saved[1]));
    if (kind == "gru") {
      const auto gates = GruGates::of(sums, step.read(saved[2]));
      const auto parts = gates.backward(grad, step.read(saved[0]));
      const Value by_product = side_by_side(parts[1]);
      return {{times(by_product, weight) + grad * gates.keep},
              {side_by_side(parts[0]), by_product}};
    }
    if (kind == "lstm") {
      const auto gates = LstmGates::of(sums);
      const Value cell = step.read(saved[2]), next = materialized(gates.next_cell(cell));
      const auto [parts, by_cell] =
          gates.backward(projection.defined() ? times(grad, projection) : grad, now[1], cell, next);
      const Value by_sums = side_by_side(parts);
      return {{times(by_sums, weight), by_cell}, {by_sums, grad, gates.next_hidden(next)}};
    }
    const Value squashed = tanh(sums);
    const Value by_sums = materialized(kind == "rnn_tanh" ? grad * (1 - squashed * squashed)
                                                          : select(sums <= 0, 0, grad));
    return {{times(by_sums, weight)}, {by_sums}};
  };
  return over_time(by_output, batch_sizes, !reverse, by_state, widths, body);
}

const Lowerings lowerings{
    {"systole::recurrence(Tensor from_input, Tensor[] state, Tensor weight, Tensor? bias, "
     "Tensor? projection, Tensor? batch_sizes, str kind, bool reverse, bool saves) -> Tensor[]",
     recurrence},
    {"systole::recurrence_backward(Tensor by_output, Tensor[] by_state, Tensor[] saved, "
     "Tensor weight, Tensor? projection, Tensor? batch_sizes, str kind, bool reverse) -> Tensor[]",
     recurrence_backward},
};

}  // namespace
}  // namespace systole::lowering

#pragma once

#include "lowering/core/tensor.h"

// One step of an LSTM or a GRU, less its products. All values are [batch, features].
namespace systole::lowering {

// The equal parts of `all` along its features.
template <size_t kCount>
std::array<Value, kCount> split_features(const Value& all) {
  const int64_t width = all.size(1) / static_cast<int64_t>(kCount);
  std::array<Value, kCount> parts;
  for (int64_t i = 0; i < std::ssize(parts); ++i) parts[i] = narrow(all, 1, i * width, width);
  return parts;
}

struct LstmGates {
  // Of the input's and the hidden state's products, added up.
  static LstmGates of(const Value& sums) {
    const auto raw = split_features<4>(sums);
    return {logistic(raw[0]), logistic(raw[1]), tanh(raw[2]), logistic(raw[3])};
  }
  Value next_cell(const Value& cell) const { return forget * cell + in * fresh; }
  Value next_hidden(const Value& next) const { return out * tanh(next); }

  // The gradients of the sums, gate by gate, and of the old cell.
  std::pair<Values, Value> backward(const Value& by_hidden, const Value& by_next, const Value& cell,
                                    const Value& next) const {
    const Value squashed = tanh(next), c = by_hidden * out * (1 - squashed * squashed) + by_next;
    return {{c * fresh * in * (1 - in), c * cell * forget * (1 - forget),
             c * in * (1 - fresh * fresh), by_hidden * squashed * out * (1 - out)},
            c * forget};
  }

  Value in, forget, fresh, out;
};

// `recalled` is the last third of the hidden state's product, which the reset gate scales. It is
// the only part that is not among the sums.
struct GruGates {
  static GruGates of(const Value& sums, const Value& recalled) {
    const auto raw = split_features<3>(sums);
    const Value reset = logistic(raw[0]);
    return {reset, logistic(raw[1]), tanh(raw[2] + reset * recalled), recalled};
  }
  // The sums and `recalled`.
  static std::array<Value, 2> add_up(const Value& from_input, const Value& from_hidden) {
    const int64_t width = from_hidden.size(1) / 3;
    return {from_input + pad_dim(narrow(from_hidden, 1, 0, 2 * width), 0, 1, 0, width),
            narrow(from_hidden, 1, 2 * width, width)};
  }
  Value next_hidden(const Value& hidden) const { return fresh + keep * (hidden - fresh); }

  // The gradients of the input's product and of the hidden state's, gate by gate.
  std::array<Values, 2> backward(const Value& grad, const Value& hidden) const {
    const Value by_fresh = grad * (1 - keep) * (1 - fresh * fresh);
    const Value by_reset = by_fresh * recalled * reset * (1 - reset),
                by_keep = grad * (hidden - fresh) * keep * (1 - keep);
    return {Values{by_reset, by_keep, by_fresh}, Values{by_reset, by_keep, by_fresh * reset}};
  }

  Value reset, keep, fresh, recalled;
};

}  // namespace systole::lowering

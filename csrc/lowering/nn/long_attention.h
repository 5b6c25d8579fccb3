#pragma once

#include "lowering/random/random.h"

// Attention in memory that grows linearly with the sequence: the scores exist a block at a time.
namespace systole::lowering {

// Whether the whole matrix of scores would dwarf the operands.
bool is_long_attention(const Tensor& query, const Tensor& key);

// The tensors are [batch, head, position, feature]. Results may be wider than the operands.
struct LongAttention {
  // The output, and the logarithm of each query's total weight.
  Values forward() const;
  // The gradients of the query, key and value, and then of the bias if that is asked for.
  Values backward(const Value& grad, const Value& output, const Value& log_total,
                  bool bias_too) const;

  Tensor query, key, value, bias;
  double dropout;
  RandomKey random;
  bool is_causal;
  std::optional<double> scale;
};

}  // namespace systole::lowering

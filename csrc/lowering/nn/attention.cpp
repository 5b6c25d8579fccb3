// Scaled dot-product attention on [batch, head, position, feature].
#include <cmath>

#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/linalg/matmul.h"
#include "lowering/nn/long_attention.h"
#include "lowering/random/random.h"

namespace systole::lowering {
namespace {

// The query heads that share a key head are folded into its positions, so keys are never repeated.
class Attention {
 public:
  Attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias,
            bool is_causal, std::optional<double> scale)
      : dtype_(common_float({query, key, value})),
        heads_(query.size(1)),
        key_heads_(key.size(1)),
        length_(query.size(2)),
        scale_(scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3))))) {
    // Scaling the queries is cheaper, where it costs no rounding to 16 bits.
    scores = dtype_ == opmath(dtype_) ? against(query * scale_, key)
                                      : materialized(against(query, key) * scale_);
    if (bias.defined()) scores = scores + broadcast_to(bias.to(scores.dtype()), scores.dims());
    const Dims square{scores.size(2), scores.size(3)};
    if (is_causal) scores = select(iota(square, 1) <= iota(square, 0), scores, -kInfinity);
  }

  // [b, h, t, d] x [b, k, s, d] -> [b, h, t, s]
  Value against(const Value& queries, const Value& keys) const {
    return unfold(multiply(fold(queries), 3, keys, 3));
  }
  // [b, h, t, s] x [b, k, s, d] -> [b, h, t, d]
  Value mix(const Value& scores, const Value& keys) const {
    return unfold(multiply(fold(scores), 3, keys, 2));
  }
  // [b, h, t, s] x [b, h, t, d] -> [b, k, s, d]
  Value collect(const Value& scores, const Value& queries) const {
    return multiply(fold(scores), 2, fold(queries), 2);
  }
  double scale() const { return scale_; }

  Value scores;

 private:
  Value fold(const Value& x) const {
    return reshape(x, {x.size(0), key_heads_, heads_ / key_heads_ * length_, x.size(3)});
  }
  Value unfold(const Value& x) const { return reshape(x, {x.size(0), heads_, length_, x.size(3)}); }
  Value multiply(const Value& a, int64_t a_dim, const Value& b, int64_t b_dim) const {
    return contract(a.to(dtype_), b.to(dtype_), {{a_dim}, {b_dim}, {0, 1}, {0, 1}});
  }

  DType dtype_;
  int64_t heads_, key_heads_, length_;
  double scale_;
};

Value drop_out(const Value& x, const RandomKey& key, double p) {
  return p == 0 ? x : select(key.dropped(x.dims(), p), 0, x * (1 / (1 - p)));
}

Tensor like(const Tensor& model, const Value& value) {
  return laid_out(value.to(model.dtype()), model.memory_order());
}

// The gradient of a broadcast from `dims`. A compiled graph has no autograd to sum it.
Value summed_to(const Value& x, const Dims& dims) {
  const int64_t added = x.rank() - std::ssize(dims);
  Dims shared = range(x.rank());
  std::erase_if(shared, [&](int64_t dim) { return dim >= added && dims[dim - added] != 1; });
  return reshape(sum(x, shared), dims);
}

Tensors attend(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias,
               double dropout, bool is_causal, Unused /*debug_mask*/, std::optional<double> scale) {
  const RandomKey random = RandomKey::of_call();
  // Backward draws the same mask from the key, which takes the place of CUDA's seed and offset.
  const auto saved = [&](const Value& word) {
    return dropout == 0 ? zeros({0}, i32) : bitcast(word, i32);
  };
  const auto results = [&](const Values& both) -> Tensors {
    return {like(query, both[0]), both[1], {}, {}, {}, {}, saved(random.low),
            saved(random.high),   {}};
  };
  if (is_long_attention(query, key)) {
    return results(
        LongAttention{query, key, value, bias, dropout, random, is_causal, scale}.forward());
  }
  const Attention attention(query, key, value, bias, is_causal, scale);
  // A query that may attend to nothing gets weights of zero.
  const Value peak = forms().softmax_shift(attention.scores, 3),
              shift = select(peak == -kInfinity, 0, peak);
  const Value e = materialized(exp(attention.scores - shift)), total = fast_sum(e, {3}, true);
  // Dividing last is cheaper, and keeps the largest weight exact in a 16-bit float.
  const Value mixed = attention.mix(drop_out(e, random, dropout), value);
  return results({mixed * select(total == 0, 0, 1 / total), squeeze(shift + log(total), 3)});
}

Tensors attend_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                        const Tensor& value, const Tensor& bias, const Dims& wanted,
                        const Tensor& out, const Tensor& log_total, Unused /*cum_seq_q*/,
                        Unused /*cum_seq_k*/, Unused /*max_q*/, Unused /*max_k*/, double dropout,
                        bool is_causal, const Tensor& low, const Tensor& high,
                        std::optional<double> scale) {
  Tensors grads(4);
  if (!grad.defined()) return grads;
  const RandomKey random =
      dropout == 0 ? RandomKey{} : RandomKey{bitcast(low, u32), bitcast(high, u32)};
  if (is_long_attention(query, key)) {
    const Values all =
        LongAttention{query, key, value, bias, dropout, random, is_causal, scale}.backward(
            grad, out, log_total, wanted[3] != 0);
    const Tensors inputs{query, key, value, bias};
    for (size_t i = 0; i < grads.size(); ++i) {
      if (wanted[i] != 0) grads[i] = like(inputs[i], all[i]);
    }
    return grads;
  }
  const Attention attention(query, key, value, bias, is_causal, scale);
  const Value shift = unsqueeze(select(log_total == -kInfinity, 0, log_total), 3);
  const Value weights = exp(attention.scores - shift);
  const Value by_weight = drop_out(attention.against(grad, value), random, dropout);
  const Value by_score = weights * (by_weight - fast_sum(widen(grad) * widen(out), {3}, true));
  if (wanted[0] != 0) grads[0] = like(query, attention.mix(by_score, key) * attention.scale());
  if (wanted[1] != 0) grads[1] = like(key, attention.collect(by_score, query) * attention.scale());
  if (wanted[2] != 0)
    grads[2] = like(value, attention.collect(drop_out(weights, random, dropout), grad));
  if (wanted[3] != 0) grads[3] = like(bias, summed_to(by_score, bias.dims()));
  return grads;
}

const Lowerings lowerings{
    {"_scaled_dot_product_fused_attention_overrideable", attend},
    {"_scaled_dot_product_fused_attention_overrideable_backward", attend_backward},
};

}  // namespace
}  // namespace systole::lowering

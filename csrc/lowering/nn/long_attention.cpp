#include "lowering/nn/long_attention.h"

#include <cmath>

#include "lowering/core/forms.h"
#include "lowering/core/jax.h"
#include "lowering/linalg/matmul.h"

namespace systole::lowering {
namespace {

// The whole matrix of scores is kept below both: a count for one head, and bytes for all together.
constexpr int64_t kMostScores = 1 << 20, kScoreBytes = 128 << 20;
// Blocks get shorter, down to a tile, while those of all heads together take more than this.
constexpr int64_t kMostBlockBytes = 32 << 20;
constexpr int64_t kLongestBlock = 512;
// The width of a TPU's tile, and of most heads.
constexpr int64_t kTile = 128;
// The blocks of a wider one would not fit in VMEM.
constexpr int64_t kWidestFlashHead = 256;

double scale_of(const LongAttention& call) {
  return call.scale.value_or(1 / std::sqrt(static_cast<double>(call.query.size(3))));
}

Value with_rank_4(const Value& x) { return reshape(x, join(Dims(4 - x.rank(), 1), x.dims())); }

bool has_long_heads(const Tensor& query, const Tensor& key) {
  return query.size(2) * key.size(2) > kMostScores;
}

// Of one score in each head of the batch.
int64_t bytes_per_score(const Tensor& query) {
  return query.size(0) * query.size(1) * item_size(opmath(query.dtype()));
}

int64_t longest_block(const Tensor& query) {
  int64_t length = kLongestBlock;
  while (length > kTile && length * length * bytes_per_score(query) > kMostBlockBytes) length /= 2;
  return length;
}

// Nothing where the Pallas kernel does not apply, or JAX is not installed.
std::optional<Values> flash(const char* kernel, const LongAttention& call, Values operands) {
  const DType dtype = common_float({call.query, call.key, call.value});
  if (!facts().runs_mosaic || (dtype != bf16 && dtype != f32) || call.dropout != 0 ||
      std::max(call.key.size(3), call.value.size(3)) > kWidestFlashHead) {
    return std::nullopt;
  }
  // The kernel compiles for each length. Short lengths that are not whole tiles tend to vary from
  // batch to batch, and the loops can be bounded.
  const bool whole_tiles = call.query.size(2) % kTile == 0 && call.key.size(2) % kTile == 0;
  if (!whole_tiles && !has_long_heads(call.query, call.key)) return std::nullopt;
  operands.insert(operands.end(), {call.query, call.key, call.value});
  if (call.bias.defined()) operands.push_back(with_rank_4(call.bias));
  return call_jax(kernel, {call.is_causal ? 1.0 : 0.0, scale_of(call)}, operands);
}

// A run of positions. The last of a sequence is moved back to fit, since padding would copy the
// mask, so its positions before `fresh` are the previous run's too.
struct Run {
  Value start, fresh;
  int64_t size;

  Value positions(const Dims& dims, int64_t dim) const { return iota(dims, dim) + start; }
};

struct Runs {
  Runs(int64_t length, int64_t longest)
      : length(length),
        count(divide_up(length, longest)),
        size(std::min(length, divide_up(length, count * kTile) * kTile)) {}

  Run operator[](const Value& i) const {
    const Value fresh = i * size;
    return {minimum(fresh, length - size), fresh, size};
  }
  bool overlap() const { return count * size != length; }

  int64_t length, count, size;
};

// The part of an array that runs select along some of its dimensions.
class Part {
 public:
  Part(const Value& whole, std::initializer_list<std::pair<int64_t, Run>> runs)
      : whole_(whole), starts_(whole.rank(), scalar(i32, 0)), sizes_(whole.dims()) {
    for (const auto& [dim, run] : runs) {
      if (sizes_[dim] == 1) continue;
      starts_[dim] = run.start;
      sizes_[dim] = run.size;
    }
  }
  Value read() const { return dynamic_slice(whole_, starts_, sizes_); }
  Value write(const Value& x) const { return dynamic_update_slice(whole_, x, starts_); }
  Value add(const Value& x) const { return write(read() + x); }

 private:
  Value whole_;
  Values starts_;
  Dims sizes_;
};

// What belongs to queries is [batch, key head, group, position, ...], so keys are never repeated.
class Blocks {
 public:
  explicit Blocks(const LongAttention& call)
      : call_(call),
        dtype_(common_float({call.query, call.key, call.value})),
        wide_(opmath(dtype_)),
        scale_(scale_of(call)),
        queries_(call.query.size(2), longest_block(call.query)),
        keys_(call.key.size(2), longest_block(call.query)),
        query_(grouped(call.query)) {
    if (call.bias.defined()) bias_ = grouped(with_rank_4(call.bias));
  }

  Values forward() const {
    const Values empty{zeros(with(query_.dims(), 4, call_.value.size(3)), wide_),
                       zeros(with(query_.dims(), 4, 1), wide_)};
    const Values all = for_loop(queries_.count, empty, [&](const Value& i, const Values& so_far) {
      const Run rows = queries_[i];
      const Softmax softmax = scan(rows, true);
      return Values{Part(so_far[0], {{3, rows}}).write(softmax.mixed * softmax.inverse_total),
                    Part(so_far[1], {{3, rows}}).write(softmax.log_total)};
    });
    const Dims rows = drop(call_.query.dims(), {3});
    return {reshape(all[0], join(rows, {call_.value.size(3)})), reshape(all[1], rows)};
  }

  Values backward(const Value& grad, const Value& output, const Value& log_total,
                  bool bias_too) const {
    const Value grads = grouped(grad), logs = grouped(unsqueeze(log_total, 3));
    const Value mean_slopes = grouped(sum(grad.to(wide_) * output.to(wide_), {3}, true));
    Values totals{zeros(query_.dims(), wide_), zeros(call_.key.dims(), wide_),
                  zeros(call_.value.dims(), wide_)};
    if (bias_too) totals.push_back(zeros(bias_.dims(), wide_));

    totals = for_loop(queries_.count, totals, [&](const Value& i, Values state) {
      const Run rows = queries_[i];
      const auto of_rows = [&](const Value& x) { return Part(x, {{3, rows}}).read(); };
      const Value query = of_rows(query_), by_output = of_rows(grads);
      const Value mean_slope = of_rows(mean_slopes);
      // Beside a bias such as -1e38, the logarithm of the total is lost to rounding.
      const Softmax softmax = bias_.defined() ? scan(rows, false) : Softmax{.shift = of_rows(logs)};
      const Part by_query(state[0], {{3, rows}});
      state[0] = zeros(query.dims(), wide_);
      state = for_keys(rows, state, [&](const Run& columns, const Values& now) {
        const Value key = Part(call_.key, {{2, columns}}).read();
        const Value value = Part(call_.value, {{2, columns}}).read();
        Value weights = exp(scores(query, rows, columns) - softmax.shift);
        if (bias_.defined()) weights = weights * softmax.inverse_total;
        if (queries_.overlap())
          weights = select(rows.positions({rows.size, 1}, 0) < rows.fresh, 0, weights);
        const Value dropped = dropped_at(weights.dims(), rows, columns);
        const Value by_score =
            weights * (drop_out(against(by_output, value), dropped) - mean_slope);
        Values next{
            now[0] + mix(by_score, key), Part(now[1], {{2, columns}}).add(collect(by_score, query)),
            Part(now[2], {{2, columns}}).add(collect(drop_out(weights, dropped), by_output))};
        if (bias_too)
          next.push_back(Part(now[3], {{3, rows}, {4, columns}}).add(summed_for_bias(by_score)));
        return next;
      });
      state[0] = by_query.add(state[0]);
      return state;
    });
    return {reshape(totals[0], call_.query.dims()) * scale_, totals[1] * scale_, totals[2],
            bias_too ? reshape(totals[3], call_.bias.dims()) : Value()};
  }

 private:
  // A weight is exp(score - shift) * inverse_total.
  struct Softmax {
    Value shift, inverse_total, log_total, mixed;
  };

  // One pass over the keys, which rescales its sums whenever it meets a higher score.
  Softmax scan(const Run& rows, bool with_values) const {
    const Value query = Part(query_, {{3, rows}}).read();
    const Dims column = with(query.dims(), 4, 1);
    // A query that may attend to nothing gets weights of zero.
    const auto shift_for = [](const Value& peak) { return select(peak == -kInfinity, 0, peak); };
    Values sums{full(column, wide_, -kInfinity), zeros(column, wide_)};
    if (with_values) sums.push_back(zeros(with(column, 4, call_.value.size(3)), wide_));
    sums = for_keys(rows, sums, [&](const Run& columns, const Values& now) {
      const Value block = scores(query, rows, columns);
      const Value peak = maximum(now[0], forms().softmax_shift(block, 4)), shift = shift_for(peak);
      const Value e = exp(block - shift), decay = exp(now[0] - shift);
      Values next{peak, now[1] * decay + fast_sum(e, {4}, true)};
      if (with_values) {
        next.push_back(now[2] * decay + mix(drop_out(e, dropped_at(e.dims(), rows, columns)),
                                            Part(call_.value, {{2, columns}}).read()));
      }
      return next;
    });
    const Value shift = shift_for(sums[0]), total = sums[1];
    return {shift, select(total == 0, 0, 1 / total), shift + log(total), sums.back()};
  }

  // Skips the keys that come after all the queries of a causal attention.
  Values for_keys(const Run& rows, Values state,
                  const std::function<Values(const Run&, const Values&)>& body) const {
    const Value end =
        call_.is_causal ? minimum(rows.start + rows.size, keys_.length) : scalar(i32, keys_.length);
    state.push_back(scalar(i32, 0));
    state = while_loop(
        state, [&](const Values& now) { return now.back() * keys_.size < end; },
        [&](const Values& now) {
          Values next = body(keys_[now.back()], now);
          next.push_back(now.back() + 1);
          return next;
        });
    state.pop_back();
    return state;
  }

  Value scores(const Value& query, const Run& rows, const Run& columns) const {
    Value block = against(query, Part(call_.key, {{2, columns}}).read()) * scale_;
    if (bias_.defined()) block = block + Part(bias_, {{3, rows}, {4, columns}}).read().to(wide_);
    const Dims square{rows.size, columns.size};
    const Value column = columns.positions(square, 1);
    if (call_.is_causal) block = select(column <= rows.positions(square, 0), block, -kInfinity);
    return keys_.overlap() ? select(column < columns.fresh, -kInfinity, block) : block;
  }

  // The same mask as that of the whole matrix.
  Value dropped_at(const Dims& dims, const Run& rows, const Run& columns) const {
    if (call_.dropout == 0) return {};
    const Value head = flat_iota(join(drop(dims, {3, 4}), {1, 1}), u32);
    const Value place = head * keys_.length + columns.positions({1, columns.size}, 1).to(u32);
    return call_.random.dropped_at(rows.positions({rows.size, 1}, 0).to(u32), place, call_.dropout);
  }
  Value drop_out(const Value& x, const Value& dropped) const {
    return dropped.defined() ? select(dropped, 0, x * (1 / (1 - call_.dropout))) : x;
  }

  Value summed_for_bias(const Value& block) const {
    Dims shared = range(5);
    std::erase_if(shared, [&](int64_t dim) { return bias_.size(dim) != 1; });
    return sum(block, shared, true);
  }

  Value grouped(const Value& x) const {
    const int64_t key_heads = x.size(1) == 1 ? 1 : call_.key.size(1);
    return reshape(x, {x.size(0), key_heads, x.size(1) / key_heads, x.size(2), x.size(3)});
  }
  // [b, k, g, t, d] x [b, k, s, d] -> [b, k, g, t, s]
  Value against(const Value& a, const Value& b) const { return multiply(a, {4}, b, {3}); }
  // [b, k, g, t, s] x [b, k, s, d] -> [b, k, g, t, d]
  Value mix(const Value& a, const Value& b) const { return multiply(a, {4}, b, {2}); }
  // [b, k, g, t, s] x [b, k, g, t, d] -> [b, k, s, d]
  Value collect(const Value& a, const Value& b) const { return multiply(a, {2, 3}, b, {2, 3}); }
  Value multiply(const Value& a, const Dims& a_dims, const Value& b, const Dims& b_dims) const {
    return contract(a.to(dtype_), b.to(dtype_), {a_dims, b_dims, {0, 1}, {0, 1}});
  }

  const LongAttention& call_;
  DType dtype_, wide_;
  double scale_;
  Runs queries_, keys_;
  Value query_, bias_;
};

}  // namespace

bool is_long_attention(const Tensor& query, const Tensor& key) {
  const int64_t queries = query.size(2), keys = key.size(2);
  // So few scores for each position take about as much memory as its features do.
  if (std::min(queries, keys) <= kTile || std::max(queries, keys) < 2 * kTile) return false;
  return has_long_heads(query, key) || queries * keys * bytes_per_score(query) >= kScoreBytes;
}

Values LongAttention::forward() const {
  const std::optional<Values> results = flash("flash_forward", *this, {});
  return results ? *results : Blocks(*this).forward();
}

Values LongAttention::backward(const Value& grad, const Value& output, const Value& log_total,
                               bool bias_too) const {
  const std::optional<Values> results =
      bias_too ? std::nullopt : flash("flash_backward", *this, {grad, output, log_total});
  return results ? *results : Blocks(*this).backward(grad, output, log_total, bias_too);
}

}  // namespace systole::lowering

// What serving needs beyond ATen: loops whose length is data, so that no shape has to follow it.
#include "lowering/core/forms.h"
#include "lowering/core/jax.h"
#include "lowering/core/lowering.h"
#include "lowering/linalg/matmul.h"

namespace systole::lowering {
namespace {

// How many keys one turn of the inner loop takes.
constexpr int64_t kKeysAtOnce = 64;

// Consecutive queries of one sequence, inside one aligned block of rows.
struct Tile {
  Tile(const Value& tiles, const Value& index) {
    const Value fields = flatten(dynamic_narrow(tiles, 0, index, 1));
    const auto field = [&](int64_t i) { return squeeze(narrow(fields, 0, i, 1), 0); };
    sequence = field(0);
    row = field(1);
    count = field(2);
    position = field(3);
  }

  Value sequence, row, count, position;
};

// `_serving/attention.py` describes the operands.
struct PagedAttention {
  Value query, cache, pages, tiles;
  int64_t rows;
  double scale;
  int64_t window;
  double soft_cap;
  bool is_causal;
  DType stored;

  int64_t heads() const { return query.size(1); }
  int64_t features() const { return query.size(3); }

  Value operator()() const {
    const Value queries = transpose(query, {1, 0, 2, 3}), zero = scalar(i32, 0);
    const Values all = while_loop(
        {zeros(queries.dims(), f32), zero},
        [&](const Values& now) {
          return (now[1] < tiles.size(0)) & (Tile(tiles, now[1]).count > 0);
        },
        [&](const Values& now) {
          const Tile tile(tiles, now[1]);
          const Values corner{zero, tile.row / rows * rows, zero, zero};
          const Dims dims = with(queries.dims(), 1, rows);
          const Value rank = iota({rows, 1, 1}, 0) + corner[1] - tile.row;
          const Value mixed = attend(dynamic_slice(queries, corner, dims), tile, rank);
          const Value merged =
              select((rank >= 0) & (rank < tile.count), mixed, dynamic_slice(now[0], corner, dims));
          return Values{dynamic_update_slice(now[0], merged, corner), now[1] + 1};
        });
    return transpose(all[0], {1, 0, 2, 3}).to(query.dtype());
  }

  // One pass over the tile's keys, which rescales its sums whenever it meets a higher score.
  // `block` is [head, row, group, feature], and `rank` is each row's place in the tile.
  Value attend(const Value& block, const Tile& tile, const Value& rank) const {
    const Value end = tile.position + tile.count, own = is_causal ? tile.position + rank : end - 1;
    const Value begin = window > 0 ? maximum(tile.position - window + 1, 0) : scalar(i32, 0);
    const Dims column = with(block.dims(), 3, 1);
    const Values sums = while_loop(
        {full(column, f32, -kInfinity), zeros(column, f32), zeros(block.dims(), f32), begin},
        [&](const Values& now) { return now[3] < end; },
        [&](const Values& now) {
          // What lies past the end may be another request's, and 0 x NaN would pass its NaN on.
          const Value at = iota({kKeysAtOnce}, 0) + now[3],
                      entries = fetch(tile, minimum(at, end - 1));
          Value scores = contract(block, half(entries, 0), {{3}, {2}, {0}, {0}}) * scale;
          if (soft_cap > 0) scores = tanh(scores / soft_cap) * soft_cap;
          const Value visible = window > 0 ? (at <= own) & (at > own - window) : at <= own;
          scores = select(visible, scores, -kInfinity);
          const Value peak = maximum(now[0], forms().softmax_shift(scores, 3));
          const Value shift = select(peak == -kInfinity, 0, peak);
          const Value weights = exp(scores - shift), decay = exp(now[0] - shift);
          const Value mixed =
              contract(weights.to(query.dtype()), half(entries, 1), {{3}, {1}, {0}, {0}});
          return Values{peak, now[1] * decay + fast_sum(weights, {3}, true), now[2] * decay + mixed,
                        now[3] + kKeysAtOnce};
        });
    return sums[2] / sums[1];
  }

  // [head, key, entry]
  Value fetch(const Tile& tile, const Value& positions) const {
    const Value sequence = broadcast_to(tile.sequence, positions.dims());
    const Value places = positions / cache.size(1), slots = positions - places * cache.size(1);
    const Value numbers = gather(pages, stack({sequence, places}, 1), {{0, 1}});
    const Value entries = bitcast(gather(cache, stack({numbers, slots}, 1), {{0, 1}}), stored);
    const Dims dims{kKeysAtOnce, heads(), cache.size(2) / heads()};
    return transpose(reshape(entries.to(query.dtype()), dims), {1, 0, 2});
  }

  Value half(const Value& entries, int64_t which) const {
    return narrow(entries, 2, which * features(), features());
  }
};

Value paged_attention(const Tensor& query, const Tensor& cache, const Tensor& pages,
                      const Tensor& tiles, int64_t rows, double scale, int64_t window,
                      double soft_cap, bool is_causal, DType stored) {
  const DType dtype = common_float({query});
  require(query.rank() == 4 && query.numel() > 0 && rows > 0 && query.size(0) % rows == 0,
          "the query must be [blocks x rows, head, group, feature]");
  require(cache.rank() == 3 && item_size(cache.dtype()) == item_size(stored) && dtype != f64 &&
              cache.size(2) % query.size(1) == 0 &&
              cache.size(2) >= 2 * query.size(1) * query.size(3),
          "the cache does not fit the query");
  require(pages.rank() == 2 && pages.dtype() == i32 && tiles.rank() == 2 && tiles.size(1) == 4 &&
              tiles.dtype() == i32,
          "the pages and the tiles must be int32 tables");
  if (facts().runs_mosaic && cache.dtype() == stored && dtype != f16) {
    const std::vector<double> constants{static_cast<double>(rows), scale,
                                        static_cast<double>(window), soft_cap,
                                        is_causal ? 1.0 : 0.0};
    if (const auto results = call_jax("paged_attention", constants, {query, cache, pages, tiles}))
      return results->at(0);
  }
  return PagedAttention{query, cache,  pages,    tiles,     rows,
                        scale, window, soft_cap, is_causal, stored}();
}

// For each row, the greatest level in [0, 1] such that the `weights` of the `values` that reach it
// add up to `mass`. Such floats order as their bits do, which are found one by one: a sort would be
// far slower, above all on a TPU.
Value level_for_mass(const Tensor& values, const Tensor& weights, const Tensor& mass) {
  require(values.rank() == 2 && common_float({values, weights, mass}) == f32,
          "expected matrices of float32");
  constexpr int kBits = 30;
  const Value level =
      for_loop(kBits, {zeros({values.size(0), 1}, i32)}, [&](const Value& i, const Values& now) {
        const Value tried = now[0] | (1 << (kBits - 1 - i));
        const Value reached =
            fast_sum(select(bitcast(values, i32) >= tried, weights, 0), {1}, true);
        return Values{select(reached >= mass, tried, now[0])};
      })[0];
  return minimum(bitcast(level, f32), 1);
}

const Lowerings lowerings{
    {"systole::paged_attention(Tensor query, Tensor cache, Tensor pages, Tensor tiles, int rows, "
     "float scale, int window, float soft_cap, bool is_causal, ScalarType stored) -> Tensor",
     paged_attention},
    {"systole::level_for_mass(Tensor values, Tensor weights, Tensor mass) -> Tensor",
     level_for_mass},
};

}  // namespace
}  // namespace systole::lowering

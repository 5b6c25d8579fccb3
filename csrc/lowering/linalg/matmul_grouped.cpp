// Matrix products in groups whose sizes are data, as in a mixture of experts.
#include "lowering/linalg/matmul_grouped.h"

#include <algorithm>
#include <bit>

#include "lowering/linalg/linalg.h"
#include "lowering/linalg/matmul.h"

namespace systole::lowering::linalg {
namespace {

// Part of one group: `member` says which positions of the window at `start` belong to it.
struct Tile {
  Value group, start, member;
  int64_t size;
};

// A little more than an average group, so that most take one tile and little of it is wasted. It is
// two or three times a power of two, and so seldom changes with the length.
int64_t tile_size(int64_t average) {
  const int64_t wanted = std::clamp<int64_t>(average + average / 8, 8, 1024);
  const auto power = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  return power >= 32 && power / 4 * 3 >= wanted ? power / 4 * 3 : power;
}

// Folds `step` over tiles that cover each group once, so the work grows with the sum of the
// groups' sizes and not with their number. Group g ends before position ends[g].
Value fold_tiles(const Value& ends, int64_t length, const Value& initial,
                 const std::function<Value(const Tile&, const Value&)>& step) {
  const int64_t groups = ends.numel();
  require(length < INT32_MAX / 2, "the grouped dimension is too long");
  raise_if((ends < pad_dim(ends, 0, 0, 1, -1)) | (ends > length), ErrorKind::runtime,
           concat("grouped_mm: offs must ascend from 0 to at most ", length, ", but holds {}"),
           ends);
  if (groups == 0 || length == 0) return initial;
  const int64_t size = std::min(length, tile_size(length / groups));
  const Value limits = clamp(ends, 0, length), total = amax(limits, {0});
  return while_loop(
      {scalar(i32, 0), initial}, [&](const Values& now) { return now[0] < total; },
      [&](const Values& now) {
        const Value& from = now[0];
        const Value to = minimum(amin(select(limits > from, limits, length), {0}), from + size);
        const Value start = minimum(from, length - size), position = start + iota({size}, 0);
        const Tile tile{sum((limits <= from).to(i32), {0}), start,
                        (position >= from) & (position < to), size};
        return Values{to, step(tile, now[1])};
      })[1];
}

// [rows, k] x [groups, k, m]
Value grouped_rows(const Value& a, const Value& b, const Value& ends) {
  require(b.size(0) == ends.numel() && a.size(1) == b.size(1), "sizes differ");
  return multiply_by_group(a, ends, b.size(2), [&](const Value& rows, const Value& group) {
    return matmul(rows, matrix_of(b, group));
  });
}

// [n, k] x [k, m], with a product for each group along k.
Value grouped_contraction(const Value& a, const Value& b, const Value& ends) {
  require(a.size(1) == b.size(0), "sizes differ");
  const Value zero = scalar(i32, 0);
  return fold_tiles(
      ends, a.size(1), zeros({ends.numel(), a.size(0), b.size(1)}, f32),
      [&](const Tile& tile, const Value& out) {
        const Value part =
            matmul(select(tile.member, columns_at(a, tile.start, tile.size), 0),
                   select(as_column(tile.member), rows_at(b, tile.start, tile.size), 0));
        return dynamic_update_slice(out, unsqueeze(matrix_of(out, tile.group) + part, 0),
                                    {tile.group, zero, zero});
      });
}

Value grouped_mm(const Tensor& a, const Tensor& b, const Tensor& ends, const Tensor& bias,
                 std::optional<DType> asked) {
  const DType dtype = common_float({a, b});
  require(dtype != f64 && !is_float8(dtype) && asked.value_or(dtype) == dtype && !bias.defined(),
          "only float32 and 16-bit floats, with no bias");
  require(std::min(a.rank(), b.rank()) >= 2 && std::max(a.rank(), b.rank()) <= 3 &&
              ends.defined() == (a.rank() == 2 || b.rank() == 2),
          "offs goes with a 2-D operand");
  if (!ends.defined()) return matmul(a, b).to(dtype);
  require(ends.rank() == 1 && ends.dtype() == i32, "offs must be a vector of int32");
  if (b.rank() == 3) return grouped_rows(a, b, ends);
  if (a.rank() == 3) return transposed(grouped_rows(transposed(b), transposed(a), ends));
  return grouped_contraction(a, b, ends).to(dtype);
}

const Lowerings lowerings{{"_grouped_mm", grouped_mm}};

}  // namespace

Value matrix_of(const Value& stacked, const Value& group) {
  return squeeze(dynamic_narrow(stacked, 0, group, 1), 0);
}

Value multiply_by_group(const Value& rows, const Value& ends, int64_t columns,
                        const GroupProduct& multiply) {
  return fold_tiles(ends, rows.size(0), zeros({rows.size(0), columns}, rows.dtype()),
                    [&](const Tile& tile, const Value& out) {
                      const Value part = multiply(rows_at(rows, tile.start, tile.size), tile.group);
                      const Value merged = select(as_column(tile.member), part.to(rows.dtype()),
                                                  rows_at(out, tile.start, tile.size));
                      return dynamic_update_slice(out, merged, {tile.start, scalar(i32, 0)});
                    });
}

}  // namespace systole::lowering::linalg

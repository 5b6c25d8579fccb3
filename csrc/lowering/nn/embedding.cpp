// Looking up rows of a table, singly or in bags.
#include "lowering/core/forms.h"
#include "lowering/core/lowering.h"
#include "lowering/index/scatter.h"
#include "lowering/reduction/reduce.h"
#include "lowering/reduction/segments.h"

namespace systole::lowering {
namespace {

// PyTorch's numbers for the ways to reduce a bag.
constexpr int64_t kSum = 0, kMean = 1, kMax = 2;

Value column_of(const Value& x) { return reshape(x, {x.numel(), 1}); }

// `count` rows, each the sum of the `rows` that the column `ids` sends there.
Value add_up(const Value& rows, const Value& ids, int64_t count) {
  return scatter(zeros({count, rows.size(1)}, rows.dtype()), ids, rows, {{0}}, std::plus<>());
}

// Copies the rows that `ids` names. That may not vectorise if it is fused with its neighbours.
Value take_rows(const Value& x, const Value& ids) {
  return materialized(gather(x, materialized(ids), {{0}}));
}

Value embedding(const Tensor& weight, const Tensor& ids, Unused /*padding_idx*/,
                Unused /*by_frequency*/, Unused /*sparse*/) {
  require(weight.rank() == 2, "the weight must be a matrix");
  return take_rows(weight,
                   unsqueeze(checked_index(ids, weight.size(0), ErrorKind::index), ids.rank()));
}

// Replaces the rows that the column `ids` names.
Value with_rows(const Value& table, const Value& ids, const Value& rows, bool are_unique) {
  return without_widening([&](const Value& x, const Value& updates, const Combiner& combine) {
    return scatter(x, ids, updates, {.indexed = {0}, .is_unique = are_unique}, combine);
  })(table, rows, nullptr);
}

// The gradient of a table of `dtype`, from that of each row that was taken, in its opmath dtype.
Value table_gradient(const Value& grad, const Value& ids, int64_t count, int64_t padding_id,
                     bool by_frequency, DType dtype) {
  const auto totals = [&](const Value& at, int64_t size) {
    const Value total = add_up(grad, at, size);
    if (!by_frequency) return total.to(dtype);
    const Value uses = add_up(full(at.dims(), i32, 1), at, size);
    return (total / maximum(uses, 1).to(total.dtype())).to(dtype);
  };
  const Value id = column_of(checked_index(ids, count, ErrorKind::index));
  // Scatter skips what is out of range.
  const Value rows = padding_id < 0 ? id : select(id == padding_id, -1, id);
  const Value none = zeros({count, grad.size(1)}, dtype);
  if (!is_sparse_update(none, grad)) return totals(rows, count);
  const Slots slots(rows, 0);
  return with_rows(none, slots.used_index(), totals(slots.of_index, ids.numel()), true);
}

Value embedding_backward(const Tensor& grad, const Tensor& ids, int64_t count, int64_t padding_id,
                         bool by_frequency) {
  return table_gradient(reshape(widen(grad), {ids.numel(), grad.size(-1)}), ids, count, padding_id,
                        by_frequency, grad.dtype());
}

Value embedding_renorm(const Tensor& self, const Tensor& ids, const Tensor& limit, double order) {
  require(self.rank() == 2, "the weight must be a matrix");
  const DType dtype = common_float({self}, true);
  const Value id = column_of(checked_index(ids, self.size(0), ErrorKind::index, true));
  const Value rows = limit_norm(gather(self, id, {{0}}).to(opmath(dtype)), order, {1}, limit);
  return with_rows(self, id, rows.to(dtype), false);
}

// The bag of each id as a column, with -1 for padding and for what follows the last bag.
Value bags_of(const Value& offset2bag, int64_t count, const Value& ids, int64_t padding_id) {
  const Value bag = column_of(offset2bag).to(i32);
  require(bag.numel() == ids.numel(), "each index needs its bag");
  return select((bag >= count) | (column_of(ids) == padding_id), -1, bag);
}

// The largest value of each bag in each column, and the first id to have it.
Values largest_in_bags(const Value& rows, const Value& id, const Value& bag, int64_t count) {
  const Dims dims{count, rows.size(1)};
  const Value best = scatter(full(dims, rows.dtype(), -kInfinity), bag, rows, {{0}}, maximum);
  const Value wins = (rows == gather(best, bag, {{0}})) | is_nan(rows);
  const Value first = scatter(full(dims, i32, INT32_MAX), bag,
                              select(wins, iota(rows.dims(), 0), INT32_MAX), {{0}}, minimum);
  const Value empty = first == INT32_MAX;
  return {select(empty, 0, best),
          select(empty, 0, gather(flatten(id), unsqueeze(first, 2), {{0}}))};
}

Values embedding_bag(const Tensor& weight, const Tensor& ids, const Tensor& offsets,
                     Unused /*by_frequency*/, int64_t mode, Unused /*sparse*/, const Tensor& scales,
                     bool include_last_offset, int64_t padding_id) {
  const DType dtype = common_float({weight, scales});
  require(weight.rank() == 2 && offsets.rank() == 1 && (ids.rank() == 1 || ids.rank() == 2),
          "an argument has the wrong rank");
  require(mode == kSum || ((mode == kMean || mode == kMax) && !scales.defined()), "no such mode");
  require(!scales.defined() || scales.dims() == Dims{ids.numel()}, "each index needs its weight");
  const int64_t count = offsets.numel() - (include_last_offset ? 1 : 0);
  if (offsets.numel() > 0) {
    raise_if(narrow(offsets, 0, 0, 1) != 0, ErrorKind::runtime, "offsets[0] has to be 0");
  }
  const Value id = column_of(checked_index(ids, weight.size(0), ErrorKind::runtime));
  const Value offset2bag = segment_ids(offsets, ids.numel());
  const Value bag = bags_of(offset2bag, count, id, padding_id);
  const Value sizes = add_up(full_like(bag, 1), bag, count);
  Value rows = take_rows(weight, id).to(opmath(dtype));
  if (scales.defined()) rows = rows * column_of(widen(scales));

  Values reduced = mode == kMax ? largest_in_bags(rows, id, bag, count)
                                : Values{add_up(rows, bag, count), flatten(sizes)};
  if (mode == kMean) reduced[0] = reduced[0] / maximum(sizes, 1).to(rows.dtype());
  const DType index = promote(ids.dtype(), offsets.dtype());
  return {reduced[0].to(dtype), offset2bag.to(index), flatten(sizes).to(index),
          reduced[1].to(index)};
}

// The gradient of each row that went into a sum or a mean, in its opmath dtype.
Value bag_rows_backward(const Tensor& grad, const Tensor& ids, const Tensor& offset2bag,
                        const Tensor& sizes, int64_t mode, const Tensor& scales,
                        int64_t padding_id) {
  Value g = widen(grad);
  if (mode == kMean) g = g / maximum(column_of(sizes).to(i32), 1).to(g.dtype());
  const Value bag = bags_of(offset2bag, g.size(0), ids, padding_id);
  const Value rows = take_rows(pad_dim(g, 0, 0, 1, 0), bag + 1);
  return scales.defined() ? rows * column_of(widen(scales)) : rows;
}

Value bag_dense_backward(const Tensor& grad, const Tensor& ids, const Tensor& offset2bag,
                         const Tensor& sizes, const Tensor& winners, int64_t count,
                         bool by_frequency, int64_t mode, const Tensor& scales,
                         int64_t padding_id) {
  const DType dtype = common_float({grad, scales});
  require(grad.rank() == 2, "the gradient must be a matrix");
  if (mode == kMax) {
    const Value g = widen(grad);
    const Value id = select(column_of(sizes) > 0, winners.to(index_type(count)), -1);
    const auto totals = [&](const Value& at, int64_t size) {
      return put_along(zeros({size, g.size(1)}, g.dtype()), 0, at, g, std::plus<>()).to(dtype);
    };
    const Value none = zeros({count, g.size(1)}, dtype);
    if (!is_sparse_update(none, g)) return totals(id, count);
    const Slots slots(id, 0);
    return without_widening([&](const Value& x, const Value& updates, const Combiner& /*none*/) {
      return put_once_along(x, 0, slots.used_index(), updates);
    })(none, totals(slots.of_index, g.size(0)), nullptr);
  }
  return table_gradient(bag_rows_backward(grad, ids, offset2bag, sizes, mode, scales, padding_id),
                        ids, count, padding_id, by_frequency, dtype);
}

Value bag_scales_backward(const Tensor& grad, const Tensor& weight, const Tensor& ids,
                          Unused /*offsets*/, const Tensor& offset2bag, int64_t mode,
                          int64_t padding_id) {
  const DType dtype = common_float({grad, weight});
  require(mode == kSum && grad.rank() == 2 && grad.size(1) == weight.size(1), "no such gradient");
  const Value bag = bags_of(offset2bag, grad.size(0), ids, padding_id);
  const Value rows = embedding(weight, flatten(ids), {}, {}, {}).to(opmath(dtype));
  return sum(select(bag < 0, 0, rows * gather(widen(grad), bag, {{0}})), {1}).to(dtype);
}

const Lowerings lowerings{
    {"embedding", embedding},
    {"embedding_dense_backward", embedding_backward},
    {"embedding_renorm_", embedding_renorm},
    {"_embedding_bag", embedding_bag},
    {"_embedding_bag_forward_only", embedding_bag},
    {"systole::embedding_bag_rows_backward(Tensor grad, Tensor indices, Tensor offset2bag, "
     "Tensor bag_size, int mode, Tensor? per_sample_weights, int padding_idx) -> Tensor",
     bag_rows_backward},
    {"_embedding_bag_dense_backward", bag_dense_backward},
    {"_embedding_bag_per_sample_weights_backward", bag_scales_backward},
};

}  // namespace
}  // namespace systole::lowering

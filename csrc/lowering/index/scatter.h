#pragma once

#include "lowering/core/tensor.h"

namespace systole::lowering {

// `torch.gather` and `torch.scatter` without checks: `index` has the shape of `x` but along `dim`.
Value take_along(const Value& x, int64_t dim, const Value& index);
Value put_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                const Combiner& combine = {});
// The same, if no index in range comes twice.
Value put_once_along(const Value& x, int64_t dim, const Value& index, const Value& updates);

// One of the reductions that PyTorch names with a string. A "mean" is a sum that is divided later.
struct Reduction {
  Reduction(const std::string& name, DType dtype);

  Value identity;
  Combiner combine;
};

using Put = std::function<Value(const Value& x, const Value& updates, const Combiner& combine)>;

// Whether `updates` reach only a small part of a large table of narrow floats, so that a float32
// copy of the table would dwarf them.
bool is_sparse_update(const Value& table, const Value& updates);
// `put`, for which no target widens the whole of `x`.
Put without_widening(Put put);

// Numbers the distinct values of `indices` along `dim`. There are as many slots as indices, and
// some stay unused.
struct Slots {
  Slots(const Value& indices, int64_t dim);

  // `index`, with -1 for the unused slots.
  Value used_index() const { return select(is_used, index, -1); }

  // The slot of each index, and the index of each slot.
  Value of_index, index;
  Value is_used;
};

// `scatter_reduce`, for any way to `put` updates into an array.
Value reduce_into(const Value& x, const Value& updates, const std::string& how, bool include_self,
                  const Put& put);

}  // namespace systole::lowering

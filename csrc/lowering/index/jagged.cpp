// Between a jagged tensor's values and a batch that is padded. Sequence i starts at offsets[i].
#include "lowering/core/lowering.h"
#include "lowering/reduction/segments.h"

namespace systole::lowering {
namespace {

const Tensor& only(const Tensors& offsets) {
  require(offsets.size() == 1 && offsets[0].rank() == 1 && offsets[0].numel() > 0,
          "there must be one jagged dimension");
  return offsets[0];
}

Value rows_or(const Value& rows, const Value& is_used, const Operand& fill) {
  return select(reshape(is_used, join(is_used.dims(), Dims(rows.rank() - is_used.rank(), 1))), rows,
                fill);
}

// An integer's extremes arrive as doubles, which may lie just beyond them.
Value padding_of(DType dtype, double padding) {
  if (!is_integer(dtype) || std::abs(padding) < 0x1p63) return scalar(dtype, padding);
  return padding > 0 ? highest(dtype) : lowest(dtype);
}

Value jagged_to_padded(const Tensor& values, const Tensors& all_offsets, const Dims& longest,
                       double padding) {
  const Value offsets = only(all_offsets);
  require(longest.size() == 1 && longest[0] >= 0 && values.rank() > 0, "the length does not fit");
  const int64_t batch = offsets.numel() - 1, total = values.size(0);
  const Dims grid{batch, longest[0]};
  const Value fill = padding_of(values.dtype(), padding);
  if (total == 0 || product(grid) == 0)
    return full(join(grid, drop(values.dims(), {0})), values.dtype(), fill);
  const Value bounds = unsqueeze(checked_index(offsets, total + 1, ErrorKind::runtime), 1);
  const Value row = narrow(bounds, 0, 0, batch) + iota(grid, 1, bounds.dtype());
  return rows_or(gather(values, unsqueeze(row, 2), {{0}}), row < narrow(bounds, 0, 1, batch), fill);
}

// What the batch lacks is zero, as the gradient of a padding that cut sequences short must be.
Value padded_to_jagged(const Tensor& padded, const Tensors& all_offsets, int64_t total) {
  const Value offsets = only(all_offsets);
  require(padded.rank() >= 2 && padded.size(0) == offsets.numel() - 1 && total >= 0,
          "the offsets do not fit the batch");
  if (total == 0 || padded.numel() == 0)
    return zeros(inserted(drop(padded.dims(), {0, 1}), 0, total), padded.dtype());
  const Value sequence = segment_ids(offsets, total);
  const Value place = iota({total}, 0) - gather(offsets.to(i32), unsqueeze(sequence, 1), {{0}});
  return rows_or(gather(padded, stack({sequence, place}, 1), {{0, 1}}),
                 (sequence >= 0) & (sequence < padded.size(0)) & (place < padded.size(1)), 0);
}

const Lowerings lowerings{
    {"_jagged_to_padded_dense_forward", jagged_to_padded},
    {"systole::padded_to_jagged(Tensor padded, Tensor[] offsets, int total) -> Tensor",
     padded_to_jagged},
};

}  // namespace
}  // namespace systole::lowering

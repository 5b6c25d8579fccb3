#include "target/cpu/forms.h"

#include "lowering/nn/spatial.h"
#include "target/cpu/sized_forms.h"

namespace systole::target::cpu {
namespace {

// Below this, widening a whole storage costs less than a change of its type.
constexpr int64_t kLeastBytesAsBits = 128 << 10;

Value reduced_in_stages(const Value& x, const Value& initial, const Dims& dims, bool keepdim,
                        const Combiner& combine) {
  const Value result = reduce(x, initial, dims, combine);
  if (!dims.empty() && x.dtype() == f32) Builder::current().hinted(result, kStages);
  return reshape(result, reduced_dims(x, dims, keepdim));
}

// One array for each position within `window`, which covers the dimensions from `first` on. For a
// small window, combining these fuses into one loop.
Values window_elements(const Value& x, const Operand& fill, int64_t first, Window window) {
  const int64_t rank = std::ssize(window.sizes);
  const Dims output = window.resolve(pick(x.dims(), range(first, first + rank))),
             places = row_major_strides(window.sizes);
  Dims low(x.rank()), high(x.rank()), gaps(x.rank());
  for (int64_t i = 0; i < rank; ++i) {
    low[first + i] = window.low[i];
    high[first + i] = window.high[i];
    gaps[first + i] = window.input_dilations[i] - 1;
  }
  Values all(product(window.sizes), pad(x, fill, low, high, gaps));
  for (int64_t element = 0; element < std::ssize(all); ++element) {
    for (int64_t i = 0; i < rank; ++i) {
      const int64_t offset = element / places[i] % window.sizes[i] * window.dilations[i];
      all[element] = narrow(all[element], first + i, offset, output[i], window.strides[i]);
    }
  }
  return all;
}

}  // namespace

// XLA would compute it again inside each user, or fuse it into a loop that does not vectorise.
Value CpuForms::materialized(const Value& x) const { return barrier(x); }

// A conversion to the same dtype does nothing, and gives the hint an instruction to be on.
Value CpuForms::in_one_loop(const Value& x) const {
  return Builder::current().hinted(unary(Opcode::convert, x), kOneLoop);
}

Value CpuForms::sum(const Value& x, const Dims& dims, bool keepdim) const {
  return reduced_in_stages(x, scalar(x.dtype(), 0), dims, keepdim, std::plus<>());
}

// Passing NaNs on would triple the time.
Value CpuForms::softmax_shift(const Value& x, int64_t dim) const {
  return reduced_in_stages(x, lowest(x.dtype()), {dim}, true,
                           [](const Value& a, const Value& b) { return select(b > a, b, a); });
}

// The channel goes last, where convolution has it.
Values CpuForms::reduce_windows(Values inputs, const Values& initial, const Sliding& sliding,
                                const Reducer& reducer) const {
  if (product(sliding.kernel) > kMostFused)
    return Forms::reduce_windows(inputs, initial, sliding, reducer);
  const int64_t last = inputs[0].rank() - 1, channel = last - sliding.rank();
  const Window window{sliding.kernel, sliding.stride, sliding.padding, sliding.overhang(),
                      sliding.dilation};
  std::vector<Values> elements(product(sliding.kernel));
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Values all =
        window_elements(move_dim(inputs[i], channel, last), initial[i], channel, window);
    for (size_t j = 0; j < all.size(); ++j) elements[j].push_back(all[j]);
  }
  Values results = elements[0];
  for (size_t j = 1; j < elements.size(); ++j) results = reducer(results, elements[j]);
  for (Value& result : results) result = move_dim(result, last, channel);
  return results;
}

// Unless `dims` lead, XLA transposes all of `x`, and back. So the dimensions before them become
// part of one index.
Value CpuForms::put_slices(const Value& x, const Value& coordinates, const Value& updates,
                           const Dims& dims, const Combiner& combine) const {
  const Dims outer = pick(x.dims(), range(dims.back() + 1));
  if (outer.size() == dims.size() || updates.numel() == 0)
    return Forms::put_slices(x, coordinates, updates, dims, combine);
  const Dims strides = row_major_strides(outer), whole = drop(range(std::ssize(outer)), dims);
  const int64_t count = coordinates.rank() - 1, before = std::ssize(whole);
  const Dims shape = join(pick(outer, whole), pick(coordinates.dims(), range(count)));
  Value row = zeros(shape, index_type(product(outer)));
  for (int64_t i = 0; i < before; ++i) row = row + iota(shape, i, row.dtype()) * strides[whole[i]];
  for (int64_t i = 0; i < std::ssize(dims); ++i)
    row = row + squeeze(narrow(coordinates, count, i, 1), count).to(row.dtype()) * strides[dims[i]];
  const Dims order =
      join(join(range(count, count + before), range(count)), range(count + before, updates.rank()));
  const Value rows =
      reshape(x, inserted(drop(x.dims(), range(std::ssize(outer))), 0, product(outer)));
  return reshape(
      scatter(rows, unsqueeze(row, row.rank()), transpose(updates, order), {{0}}, combine),
      x.dims());
}

// XLA widens a whole array of narrow floats to write to a part of it, but updates integers in
// place.
DType CpuForms::dtype_for_partial_write(DType dtype, int64_t bytes) const {
  const bool is_widened = dtype == bf16 || is_float8(dtype);
  return is_widened && bytes >= kLeastBytesAsBits ? unsigned_of_size(item_size(dtype)) : dtype;
}

}  // namespace systole::target::cpu

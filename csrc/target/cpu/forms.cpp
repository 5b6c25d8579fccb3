#include "target/cpu/forms.h"

#include "lowering/linalg/matmul.h"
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

// The plugin multiplies bfloat16 and int8 as they are only with a left operand in row-major order.
// It checks that before it moves transposes into the product, and then fails at the launch. So no
// transpose may reach the product from the left.
Value CpuForms::dot(const Value& a, const Value& b, const Contraction& contraction,
                    DType dtype) const {
  const bool stays_narrow = (a.dtype() == bf16 || a.dtype() == i8) && a.dtype() != dtype;
  return dot_general(stays_narrow ? barrier(a) : a, b, contraction, dtype);
}

Value CpuForms::matrix_product(const Tensor& a, const Tensor& b) const {
  // The plugin widens the operands of a product with a transpose anyway, and is then faster at it
  // than at a copy in another order.
  const Dims row_major = range(a.rank());
  const bool widens = a.dtype() == bf16 && b.dtype() == bf16 &&
                      (a.memory_order() != row_major || b.memory_order() != row_major);
  const Values operands = widens ? Values{widen(a), widen(b)} : Values{a, b};
  const Value result = matmul(operands[0], operands[1]);
  const bool is_left_transposed = a.numel() > 0 && b.numel() > 0 &&
                                  a.memory_order() == Dims{1, 0} && b.memory_order() == Dims{0, 1};
  return is_left_transposed ? Builder::current().hinted(result, kTransposedLeft) : result;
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

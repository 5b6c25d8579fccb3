#pragma once

#include <optional>

#include "hlo/fragment.h"
#include "hlo/reduction.h"

// PyTorch's side of a lowering: tensors, numbers, and the rules by which their dtypes combine.
namespace systole::lowering {

using namespace hlo;  // NOLINT(google-build-using-namespace): formulas should read as formulas.

// An argument or a result of an op: a tensor, a number that is passed at run time, or None, which
// is undefined. Only its type and strides enter the cache key.
class Tensor : public Value {
 public:
  Tensor() = default;
  Tensor(const Value& value) : Value(value) {}

  // The host converts its numbers itself, so a double never has to reach the device.
  Value to(DType dtype) const;
  // The same, but a number that `dtype` cannot hold raises, as in `fill_`.
  Value checked_to(DType dtype) const;
  // The dimensions from outermost to innermost in memory.
  Dims memory_order() const;

  // The position among the call's operands; -1 for what a lowering computed.
  int source = -1;
  // A Python number or a 0-dim CPU tensor.
  bool on_host = false;
  // A Python number: it counts least when dtypes are promoted.
  bool is_number = false;
  Folding folding = Folding::never;
  // Of an argument.
  Dims strides;
  // Of a result: its memory order, where that is not row-major.
  Dims layout;
};

// A number that is usually round, such as `alpha`. While it is, programs hold it as a constant, and
// XLA removes the arithmetic and the `select`s that it makes needless.
struct Coefficient : Tensor {};

using Tensors = std::vector<Tensor>;

// A dimension of the op's first argument, wrapped and range-checked. A 0-dim tensor has the one
// dimension 0, so see `at_least_1d`.
struct Dim {
  int64_t index;
  operator int64_t() const { return index; }
};

int64_t wrap_dim(int64_t dim, int64_t rank);
// Wrapped and sorted; a repeat fails. None and an empty list stand for all dimensions.
Dims wrap_dims(const std::optional<Dims>& dims, int64_t rank);
Value at_least_1d(const Value& x);

// `value`, to be stored in this memory order, or channels-last if `like` is.
Tensor laid_out(const Value& value, Dims order);
Tensor in_format_of(const Tensor& like, const Value& value);
// The memory order that PyTorch gives the result of an elementwise op.
Dims pointwise_order(const Dims& dims, const Tensors& operands);

DType default_dtype();
DType promote(DType a, DType b);
// `torch.result_type`. Undefined tensors are skipped.
DType result_type(const Tensors& tensors);
bool can_cast(DType from, DType to);
// The dtype that arithmetic runs in: float32 for narrower floats.
constexpr DType opmath(DType dtype) { return is_float(dtype) && dtype != f64 ? f32 : dtype; }
// `dtype`, or the default dtype in place of an integer or bool.
DType inexact(DType dtype);
// `x` in its opmath dtype.
Value widen(const Tensor& x);
// `x` as an operand of an op whose result is `result`: in that dtype's opmath. Only a 0-dim operand
// skips the rounding to `result` on the way.
Value widen(const Tensor& x, DType result);
// Fails unless the defined tensors share a dtype that is floating-point or, if allowed, complex.
DType common_float(const Tensors& tensors, bool complex_too = false);

template <class... Ts>
std::array<Value, sizeof...(Ts)> convert(DType dtype, const Ts&... tensors) {
  return {tensors.to(dtype)...};
}

}  // namespace systole::lowering

#include "lowering/core/tensor.h"

#include <algorithm>
#include <utility>

#include "lowering/core/context.h"

namespace systole::lowering {
namespace {

Value convert_on_host(const Tensor& x, DType dtype, bool checked) {
  if (!x.on_host) return x.Value::to(dtype);
  return Context::current().scalar({.dtype = dtype, .sources = {x.source}, .checked = checked},
                                   x.folding);
}

// How a dtype of lower priority (a 0-dim tensor's, a number's) bears on one of higher priority.
std::optional<DType> combine(std::optional<DType> higher, std::optional<DType> lower) {
  if (!higher || !lower) return higher ? higher : lower;
  if (is_complex(*higher)) return higher;
  if (is_complex(*lower)) {
    require(*higher != f16, "complex32 is not supported");
    return is_float(*higher) ? complex_type(*higher) : lower;
  }
  if (is_float(*higher)) return higher;
  return *higher == pred || is_float(*lower) ? promote(*higher, *lower) : higher;
}

}  // namespace

Value Tensor::to(DType dtype) const { return convert_on_host(*this, dtype, false); }
Value Tensor::checked_to(DType dtype) const { return convert_on_host(*this, dtype, true); }
Dims Tensor::memory_order() const { return pointwise_order(dims(), {*this}); }

int64_t wrap_dim(int64_t dim, int64_t rank) {
  rank = std::max<int64_t>(rank, 1);
  require(dim >= -rank && dim < rank, "dimension ", dim, " is out of range");
  return dim < 0 ? dim + rank : dim;
}

Dims wrap_dims(const std::optional<Dims>& dims, int64_t rank) {
  require(rank <= 64, "PyTorch takes lists of dimensions for at most 64");
  if (!dims || dims->empty()) return range(rank);
  Dims wrapped;
  for (int64_t dim : *dims) wrapped.push_back(wrap_dim(dim, rank));
  std::ranges::sort(wrapped);
  require(std::ranges::adjacent_find(wrapped) == wrapped.end(), "a dimension is repeated");
  return rank == 0 ? Dims{} : wrapped;
}

Value at_least_1d(const Value& x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

DType default_dtype() { return Context::current().default_dtype; }

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (a > b) std::swap(a, b);
  const auto wide_unsigned = [](DType dtype) { return is_unsigned(dtype) && dtype != u8; };
  require(!is_float8(b) && (is_float(b) || (!wide_unsigned(a) && !wide_unsigned(b))), a, " and ", b,
          " do not promote");
  if (a == u8 && b == i8) return i16;
  if (a == f16 && b == bf16) return f32;
  return a == f64 && b == c64 ? c128 : b;
}

DType result_type(const Tensors& tensors) {
  std::optional<DType> dimensioned, zero_dim, number;
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    DType dtype = tensor.dtype();
    if (tensor.is_number && is_inexact(dtype))
      dtype = is_float(dtype) ? default_dtype() : complex_type(default_dtype());
    std::optional<DType>& group = tensor.is_number    ? number
                                  : tensor.rank() > 0 ? dimensioned
                                                      : zero_dim;
    group = group ? promote(*group, dtype) : dtype;
  }
  const std::optional<DType> result = combine(dimensioned, combine(zero_dim, number));
  if (!result) fail("there is no tensor to take a dtype from");
  return *result;
}

bool can_cast(DType from, DType to) {
  const auto category = [](DType dtype) {
    return is_complex(dtype) ? 3 : is_float(dtype) ? 2 : dtype != pred ? 1 : 0;
  };
  return category(from) <= category(to);
}

DType inexact(DType dtype) { return is_inexact(dtype) ? dtype : default_dtype(); }

Value widen(const Tensor& x) { return x.to(opmath(x.dtype())); }

Value widen(const Tensor& x, DType result) {
  return x.rank() == 0 ? x.to(opmath(result)) : x.to(result).to(opmath(result));
}

DType common_float(const Tensors& tensors, bool complex_too) {
  const DType dtype = tensors[0].dtype();
  require(is_float(dtype) || (complex_too && is_complex(dtype)), "not implemented for ", dtype);
  for (const Tensor& tensor : tensors) {
    require(!tensor.defined() || tensor.dtype() == dtype, "dtypes differ: ", dtype, " and ",
            tensor.dtype());
  }
  return dtype;
}

}  // namespace systole::lowering

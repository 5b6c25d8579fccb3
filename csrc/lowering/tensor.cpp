#include "lowering/tensor.h"

#include <algorithm>
#include <utility>

#include "lowering/context.h"

namespace systole::lowering {
namespace {

Value convert_on_host(const Tensor& x, DType dtype, bool checked) {
  if (!x.on_host) return x.Value::to(dtype);
  return Context::current().scalar({.dtype = dtype, .sources = {x.source}, .checked = checked},
                                   x.baking);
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

// Whether the first of two dimensions lies further out in memory (1), further in (-1), or neither.
int compare_in_memory(const Dims& dims, const std::vector<Dims>& all_strides, int64_t a,
                      int64_t b) {
  for (const Dims& strides : all_strides) {
    if (strides[a] == 0 || strides[b] == 0) continue;
    if (strides[a] != strides[b]) return strides[a] > strides[b] ? 1 : -1;
    if (dims[a] > dims[b]) return 1;
  }
  return 0;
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

Tensor laid_out(const Value& value, Dims order) {
  Tensor result = value;
  result.layout = std::move(order);
  return result;
}

Tensor in_format_of(const Tensor& like, const Value& value) {
  if (like.rank() < 4 || like.rank() > 5 || value.rank() != like.rank()) return value;
  const Dims channels_last = join(drop(range(like.rank()), {1}), {1});
  if (like.strides.empty() || like.numel() == 0 || like.strides[1] == 0) return value;
  // As in `suggest_memory_format`, the strides of dimensions of size 1 count too.
  int64_t extent = 0;
  for (int64_t i = like.rank() - 1; i >= 0; --i) {
    const int64_t dim = channels_last[i];
    if (like.strides[dim] < extent || (dim == 0 && extent == like.strides[1])) return value;
    extent = like.strides[dim] * like.size(dim);
  }
  return laid_out(value, channels_last);
}

Dims pointwise_order(const Dims& dims, const Tensors& operands) {
  std::vector<Dims> all_strides;
  bool row_major = true;
  for (const Tensor& operand : operands) {
    if (operand.strides.empty() || operand.strides.size() > dims.size()) continue;
    const Dims dense = row_major_strides(operand.dims());
    Dims& strides = all_strides.emplace_back(dims.size());
    const size_t shift = dims.size() - operand.strides.size();
    for (size_t i = 0; i < operand.strides.size(); ++i) {
      if (operand.dims()[i] == dims[i + shift]) strides[i + shift] = operand.strides[i];
      row_major = row_major && (operand.dims()[i] == 1 || operand.strides[i] == dense[i]);
    }
  }
  Dims order = range(std::ssize(dims));
  if (row_major) return order;
  // An insertion sort from the innermost dimension, which passes over pairs that have no order.
  for (int64_t start = std::ssize(order) - 2; start >= 0; --start) {
    for (int64_t moving = start, inner = start + 1; inner < std::ssize(order); ++inner) {
      const int comparison = compare_in_memory(dims, all_strides, order[inner], order[moving]);
      if (comparison < 0) break;
      if (comparison > 0) std::swap(order[inner], order[std::exchange(moving, inner)]);
    }
  }
  return order;
}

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

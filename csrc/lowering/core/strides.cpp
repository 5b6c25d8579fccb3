#include "lowering/core/strides.h"

#include <algorithm>
#include <utility>

namespace systole::lowering {
namespace {

Dims channels_last(int64_t rank) { return join(drop(range(rank), {1}), {1}); }

Dims strides_in(const Dims& dims, const Dims& order) {
  return pick(row_major_strides(pick(dims, order)), inverse_permutation(order));
}

// Whether the tensor is dense in this order. The stride of a dimension of size 1 may be anything.
bool lies_in(const Tensor& x, const Dims& order) {
  const Dims dense = strides_in(x.dims(), order);
  return std::ranges::all_of(
      order, [&](int64_t dim) { return x.size(dim) == 1 || x.strides[dim] == dense[dim]; });
}

// PyTorch's `suggest_memory_format`, for which the strides of dimensions of size 1 count too.
bool suggests_channels_last(const Dims& dims, const Dims& strides) {
  const int64_t rank = std::ssize(dims);
  if (rank < 4 || rank > 5 || strides.empty() || product(dims) == 0 || strides[1] == 0)
    return false;
  const Dims order = channels_last(rank);
  int64_t extent = 0;
  for (int64_t i = rank - 1; i >= 0; --i) {
    const int64_t dim = order[i];
    if (strides[dim] < extent || (dim == 0 && extent == strides[1])) return false;
    extent = strides[dim] * dims[dim];
  }
  return true;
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

// A row-major tensor is cheaper to read. So an order that only moves dimensions of size 1 is kept
// just where it matters, which is where it makes later ops choose channels-last.
Dims simplified(const Dims& dims, Dims order) {
  Dims significant = order;
  std::erase_if(significant, [&](int64_t dim) { return dims[dim] == 1; });
  if (std::ranges::is_sorted(significant) && !suggests_channels_last(dims, strides_in(dims, order)))
    std::ranges::sort(order);
  return order;
}

// As `empty_like`.
Dims preserved_order(const Dims& dims, const Tensor& x) {
  if (x.strides.empty() || x.dims() != dims) return range(std::ssize(dims));
  return order_by_strides(dims, {x.strides});
}

}  // namespace

bool is_contiguous(const Tensor& x) { return x.strides.empty() || lies_in(x, range(x.rank())); }

Dims broadcast_strides(const Tensor& operand, const Dims& dims) {
  Dims strides(dims.size());
  const size_t shift = dims.size() - operand.strides.size();
  for (size_t i = 0; i < operand.strides.size(); ++i) {
    if (operand.dims()[i] == dims[i + shift]) strides[i + shift] = operand.strides[i];
  }
  return strides;
}

Dims order_by_strides(const Dims& dims, const std::vector<Dims>& all_strides) {
  Dims order = range(std::ssize(dims));
  // An insertion sort from the innermost dimension, which passes over pairs that have no order.
  for (int64_t start = std::ssize(order) - 2; start >= 0; --start) {
    for (int64_t moving = start, inner = start + 1; inner < std::ssize(order); ++inner) {
      const int comparison = compare_in_memory(dims, all_strides, order[inner], order[moving]);
      if (comparison < 0) break;
      if (comparison > 0) std::swap(order[inner], order[std::exchange(moving, inner)]);
    }
  }
  return simplified(dims, order);
}

Dims pointwise_order(const Dims& dims, const Tensors& operands) {
  const int64_t rank = std::ssize(dims);
  std::vector<Dims> all_strides;
  bool all_contiguous = true, all_channels_last = rank == 4;
  // The 2 of `x * 2` is broadcast like any operand. The `alpha` beside two tensors is not.
  const bool numbers_count = std::ranges::count(operands, false, &Tensor::is_number) < 2;
  for (const Tensor& operand : operands) {
    if ((operand.is_number && !numbers_count) || operand.rank() > rank) continue;
    const bool whole = operand.dims() == dims;
    all_contiguous = all_contiguous && whole && is_contiguous(operand);
    all_channels_last = all_channels_last && whole && !operand.strides.empty() &&
                        lies_in(operand, channels_last(rank));
    all_strides.push_back(broadcast_strides(operand, dims));
  }
  if (all_contiguous || product(dims) == 0) return range(rank);
  return all_channels_last ? channels_last(rank) : order_by_strides(dims, all_strides);
}

Tensor laid_out(const Value& value, Dims order) {
  Tensor result = value;
  result.layout = std::move(order);
  return result;
}

Tensor in_format_of(const Tensor& like, const Value& value) {
  if (value.rank() != like.rank() || !suggests_channels_last(like.dims(), like.strides))
    return value;
  return laid_out(value, channels_last(like.rank()));
}

Dims as_unary(const Dims& dims, const Tensors& operands) {
  return pointwise_order(dims, {operands[0]});
}

Dims second_leads(const Dims& dims, const Tensors& operands) {
  return pointwise_order(dims, {operands[1], operands[0]});
}

Dims like_first(const Dims& dims, const Tensors& operands) {
  return preserved_order(dims, operands[0]);
}

Dims like_second(const Dims& dims, const Tensors& operands) {
  return preserved_order(dims, operands[1]);
}

Dims contiguous(const Dims& dims, const Tensors& /*operands*/) { return range(std::ssize(dims)); }

}  // namespace systole::lowering

#include "lowering/sum.h"

#include <numeric>

#include "lowering/context.h"
#include "lowering/reduce.h"

namespace systole::lowering {
namespace {

// A dot adds in sequence, so a longer sum keeps the better rounding of XLA's tree.
constexpr int64_t kLongestDot = 4096;
constexpr int64_t kRowsAtOnce = 256;
// A smaller array gains more from fusing with its neighbours.
constexpr int64_t kLeastElements = 2048;

}  // namespace

// XLA's CPU backend adds one element at a time in a reduction, but vectorises a product with ones.
Value fast_sum(const Value& x, const Dims& dims, bool keepdim) {
  const int64_t count = std::ssize(dims), length = product(pick(x.dims(), dims));
  const bool leading = dims == range(count), trailing = dims == range(x.rank() - count, x.rank());
  const bool wanted = target() == Target::cpu && x.dtype() == f32 && leading != trailing;
  // Long columns are summed in two stages, as a wider matrix first.
  if (const int64_t rows = std::gcd(length, kRowsAtOnce);
      wanted && leading && length > kLongestDot && rows >= 8 && x.numel() > 0) {
    const Value partial = fast_sum(reshape(x, {rows, x.numel() / rows}), {0});
    return reshape(fast_sum(reshape(partial, {length / rows, x.numel() / length}), {0}),
                   reduced_dims(x, dims, keepdim));
  }
  if (!wanted || length < 8 || length > kLongestDot || x.numel() < kLeastElements) {
    return sum(x, dims, keepdim);
  }
  // With one row of ones, XLA would fuse the product with its producer, as scalar code again.
  const int64_t others = x.numel() / length;
  const Value totals =
      leading
          ? dot_general(full({2, length}, f32, 1), reshape(x, {length, others}), {{1}, {0}}, f32)
          : dot_general(reshape(x, {others, length}), full({length, 2}, f32, 1), {{1}, {0}}, f32);
  return reshape(narrow(totals, leading ? 0 : 1, 0, 1), reduced_dims(x, dims, keepdim));
}

Value softmax_shift(const Value& x, int64_t dim) {
  if (target() != Target::cpu) return amax(x, {dim}, true);
  // There, passing NaNs on triples the time.
  return reduce(
      x, lowest(x.dtype()), {dim},
      [](const Value& a, const Value& b) { return select(b > a, b, a); }, true);
}

}  // namespace systole::lowering

// Finding values in a sorted sequence, or in a set.
#include "lowering/index/search.h"

#include <bit>

#include "lowering/core/lowering.h"
#include "lowering/index/scatter.h"
#include "lowering/index/sort.h"

namespace systole::lowering {
namespace {

DType searched_type(const Tensor& a, const Tensor& b) {
  const DType dtype = result_type({a, b});
  require(dtype != pred && !is_complex(dtype), "cannot search ", dtype);
  return dtype;
}

Value searchsorted(const Tensor& sequence, const Tensor& self, bool out_int32, bool right,
                   const std::optional<std::string>& side, const Tensor& sorter) {
  require(!side || side == "right" || (side == "left" && !right), "the side is not valid");
  const int64_t last = sequence.rank() - 1;
  require(last == 0 || (last > 0 && drop(sequence.dims(), {last}) == drop(self.dims(), {last}) &&
                        self.rank() == sequence.rank()),
          "the sequence and the values have different batches");
  const DType dtype = searched_type(sequence, self);
  Value boundaries = sequence.to(dtype);
  if (sorter.defined()) {
    require(sorter.type() == Type{i64, sequence.dims()}, "the sorter does not fit");
    boundaries = take_along(boundaries, last,
                            checked_index(sorter, sequence.size(last), ErrorKind::runtime));
  }
  const Value values = last == 0 ? flatten(self.to(dtype)) : self.to(dtype);
  const Combiner stops =
      right || side == "right" ? Combiner(std::greater<>()) : std::greater_equal<>();
  return reshape(search_sorted(boundaries, values, stops), self.dims()).to(out_int32 ? i32 : i64);
}

Value bucketize(const Tensor& self, const Tensor& boundaries, bool out_int32, bool right) {
  require(boundaries.rank() == 1, "the boundaries must be a vector");
  return searchsorted(boundaries, self, out_int32, right, {}, {});
}

Value isin(const Tensor& elements, const Tensor& members, Unused /*assume_unique*/, bool invert) {
  for (const Tensor* side : {&elements, &members}) searched_type(*side, *side);
  const DType dtype = result_type({elements, members});
  const Value x = flatten(elements.to(dtype)), set = flatten(members.to(dtype));
  Value found;
  if (set.numel() <= facts().longest_linear_search) {
    found = amax(unsqueeze(set, 1) == x, {0});
  } else {
    const Value sorted = sort_with_indices(set, 0)[0];
    const Value place = search_sorted(
        sorted, x, [](const Value& member, const Value& value) { return ~(member < value); });
    found = take_along(sorted, 0, place) == x;
  }
  return reshape(invert ? ~found : found, elements.dims());
}

const Lowerings lowerings{
    {"searchsorted.Tensor", searchsorted}, {"searchsorted.Scalar", searchsorted},
    {"bucketize.Tensor", bucketize},       {"bucketize.Scalar", bucketize},
    {"isin.Tensor_Tensor", isin},          {"isin.Tensor_Scalar", isin},
    {"isin.Scalar_Tensor", isin},
};

}  // namespace

Value search_sorted(const Value& boundaries, const Value& values, const Combiner& stops) {
  const int64_t last = boundaries.rank() - 1, count = boundaries.size(last);
  require(count <= INT32_MAX, "too many boundaries");
  if (count <= facts().longest_linear_search) {
    const Value stopped = stops(unsqueeze(boundaries, last + 1), unsqueeze(values, last));
    return reduce(select(stopped, iota(stopped.dims(), last), count), count, {last}, minimum);
  }
  const auto halve = [&](const Value& /*step*/, const Values& span) -> Values {
    const Value &low = span[0], &high = span[1], middle = low + ((high - low) >> 1);
    const Value stopped = (low == high) | stops(take_along(boundaries, last, middle), values);
    return {select(stopped, low, middle + 1), select(stopped, middle, high)};
  };
  return for_loop(static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(count))),
                  {zeros(values.dims(), i32), full(values.dims(), i32, count)}, halve)[0];
}

}  // namespace systole::lowering

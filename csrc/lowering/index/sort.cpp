// The order of elements: sorting, those of a given rank, and searching a sorted sequence or a set.
#include "lowering/index/sort.h"

#include <bit>

#include "lowering/core/lowering.h"
#include "lowering/core/strides.h"
#include "lowering/index/scatter.h"

namespace systole::lowering {
namespace {

// Integers in the order of `x`, so that a sort compares them with one instruction. Both zeros are
// equal, and so are all NaNs, which come last.
Value ordered_key(const Value& x) {
  if (!is_float(x.dtype())) return item_size(x.dtype()) < 4 ? x.to(i32) : x;
  const bool is_wide = x.dtype() == f64;
  const Value bits = is_wide ? bitcast(x, i64) : bitcast(x.to(f32), i32);
  const Value most = highest(bits.dtype()), magnitude = bits & most;
  const int64_t infinity = is_wide ? 0x7FF0'0000'0000'0000 : 0x7F80'0000;
  return select(magnitude > infinity, most, select(bits < 0, -magnitude, magnitude));
}

Tensors sorted(const Tensor& self, Unused /*stable*/, Dim dim, bool descending) {
  const Values both = sort_with_indices(at_least_1d(self), dim, descending);
  const Dims order = like_first(self.dims(), {self});
  return {laid_out(reshape(both[0], self.dims()), order),
          laid_out(reshape(both[1], self.dims()).to(i64), order)};
}

// XLA's top-k orders floats by their bits, so NaNs lose their sign first.
Values best_along_last(const Value& x, int64_t k, bool largest) {
  const auto turned = [&](const Value& y) {
    return largest ? y : bitcast(bitcast(y, i32) ^ INT32_MIN, f32);
  };
  const Values best = top_k(turned(select(is_nan(x), kNaN, x)), k);
  return {turned(best[0]), best[1]};
}

Values topk(const Tensor& self, int64_t k, Dim dim, bool largest, Unused /*sorted*/) {
  const Value x = at_least_1d(self);
  require(k >= 0 && k <= x.size(dim) && x.dtype() != pred, "k is out of range");
  Values best;
  if (is_float(x.dtype()) && opmath(x.dtype()) == f32 && k > 0 && x.numel() > 0) {
    for (const Value& part : best_along_last(move_dim(x.to(f32), dim, x.rank() - 1), k, largest)) {
      best.push_back(move_dim(part, x.rank() - 1, dim));
    }
  } else {
    for (const Value& part : sort_with_indices(x, dim, largest))
      best.push_back(narrow(part, dim, 0, k));
  }
  const Dims dims = self.rank() == 0 ? Dims{} : best[0].dims();
  return {reshape(best[0], dims).to(x.dtype()), reshape(best[1], dims).to(i64)};
}

// The value and the index at the place in the sorted order that `choose(sorted values)` gives.
Values ranked(const Tensor& self, Dim dim, bool keepdim,
              const std::function<Value(const Value&)>& choose) {
  const Value x = at_least_1d(self);
  require(x.size(dim) > 0, "no element to choose");
  const Values both = sort_with_indices(x, dim);
  const Value place = choose(both[0]);
  const Dims dims = reduced_dims(self, wrap_dims(Dims{dim}, self.rank()), keepdim);
  const auto chosen = [&](const Value& all) {
    return reshape(
        place.rank() == 0 ? dynamic_narrow(all, dim, place, 1) : take_along(all, dim, place), dims);
  };
  return {chosen(both[0]), chosen(both[1]).to(i64)};
}

Values kthvalue(const Tensor& self, const Tensor& k, Dim dim, bool keepdim) {
  require(self.dtype() != pred, "not defined for bool");
  const auto size = static_cast<double>(at_least_1d(self).size(dim));
  guard(
      {k}, [size](auto numbers) { return numbers[0] >= 1 && numbers[0] <= size; },
      concat("kthvalue(): selected number k out of range for dimension ", dim.index));
  return ranked(self, dim, keepdim, [&](const Value& /*x*/) { return k.to(i32) - 1; });
}

// The lower of the two middle elements. NaNs sort last, so the first of them follows the numbers.
template <bool kSkipNan>
Values median_at(const Tensor& self, Dim dim, bool keepdim) {
  require(self.dtype() != pred, "not defined for bool");
  return ranked(self, dim, keepdim, [&](const Value& x) {
    const Value numbers = sum((~is_nan(x)).to(i32), {dim}, true), middle = (numbers - 1) / 2;
    return kSkipNan ? middle : select(numbers < x.size(dim), numbers, middle);
  });
}

template <bool kSkipNan>
Value median(const Tensor& self) {
  if (self.numel() == 0 && is_float(self.dtype())) return scalar(self.dtype(), kNaN);
  return median_at<kSkipNan>(flatten(self), {0}, false)[0];
}

// The least of the most frequent values, at its last index.
Values mode(const Tensor& self, Dim dim, bool keepdim) {
  return ranked(self, dim, keepdim, [&](const Value& x) {
    const Value place = iota(x.dims(), dim);
    const Value run_start = scan(select(x != pad_dim(x, 0, dim, 1, -1), place, 0), 0, dim, maximum);
    const Value length = place - run_start;
    return amin(select(length == amax(length, {dim}, true), place, INT32_MAX), {dim}, true);
  });
}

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
    {"sort.stable", sorted},
    {"topk", topk},
    {"kthvalue", kthvalue},
    {"median", median<false>},
    {"nanmedian", median<true>},
    {"median.dim", median_at<false>},
    {"nanmedian.dim", median_at<true>},
    {"mode", mode},
    {"searchsorted.Tensor", searchsorted},
    {"searchsorted.Scalar", searchsorted},
    {"bucketize.Tensor", bucketize},
    {"bucketize.Scalar", bucketize},
    {"isin.Tensor_Tensor", isin},
    {"isin.Tensor_Scalar", isin},
    {"isin.Scalar_Tensor", isin},
};

}  // namespace

Values sort_with_indices(const Value& x, int64_t dim, bool descending) {
  require(!is_complex(x.dtype()) && x.size(dim) <= INT32_MAX, "cannot sort ", x.type());
  const Value place = iota(x.dims(), dim);
  if (x.dtype() != f64 || facts().has_ieee_float64) {
    const Value key = ordered_key(x);
    const Values all = sort({descending ? ~key : key, x, place}, dim);
    return {all[1], all[2]};
  }
  // A TPU's float64 has no bits to read. The second sort parts the NaNs from the infinities.
  const Value nan = is_nan(x), number = select(nan, kInfinity, x);
  const Values first = sort({descending ? -number : number, x, place}, dim);
  const Values all = sort({(is_nan(first[1]) != descending).to(i32), first[1], first[2]}, dim);
  return {all[1], all[2]};
}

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

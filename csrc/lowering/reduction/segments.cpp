// Ops on consecutive runs of elements, whose lengths are data.
#include "lowering/reduction/segments.h"

#include "lowering/core/lowering.h"
#include "lowering/index/scatter.h"

namespace systole::lowering {
namespace {

// Where each run starts, and after that where the last one ends.
Value offsets_of(const Value& lengths) {
  const int64_t last = lengths.rank() - 1;
  return pad_dim(scan(lengths, 0, last, std::plus<>()), 0, last, 1, 0);
}

void check_total(const Value& offsets, int64_t size) {
  const Value total = narrow(offsets, offsets.rank() - 1, offsets.size(-1) - 1, 1);
  raise_if(total != size, ErrorKind::runtime,
           concat("the lengths add up to {}, but the size is ", size), total);
}

Value repeat_interleave(const Tensor& repeats, int64_t size) {
  const Value offsets = offsets_of(repeats);
  check_total(offsets, size);
  return segment_ids(offsets, size).to(repeats.dtype());
}

// The segments of `data` along `axis`. Each index of the dimensions before it has its own.
class Segments {
 public:
  Segments(const Tensor& data, const Tensor& lengths, const Tensor& offsets, int64_t axis,
           bool covering) {
    const Tensor& given = offsets.defined() ? offsets : lengths;
    axis = wrap_dim(axis, data.rank());
    require(given.defined() && given.rank() == axis + 1 && data.rank() > axis,
            "the axis must be the last dimension of the lengths or offsets");
    const Value bounds = offsets.defined() ? Value(offsets) : offsets_of(lengths);
    if (covering && !offsets.defined()) check_total(bounds, data.size(axis));
    ids_ = unsqueeze(segment_ids(bounds, data.size(axis)), axis + 1);
    addressing_ = {{axis}, range(axis), range(axis)};
    dims_ = with(data.dims(), axis, bounds.size(axis) - 1);
    const Value narrowed = bounds.to(i32);
    const Value sizes =
        narrow(narrowed, axis, 1, dims_[axis]) - narrow(narrowed, axis, 0, dims_[axis]);
    sizes_ = broadcast_in_dim(sizes, dims_, range(axis + 1));
    covered_ = broadcast_in_dim(squeeze((ids_ >= 0) & (ids_ < dims_[axis]), axis + 1), data.dims(),
                                range(axis + 1));
  }

  const Value& sizes() const { return sizes_; }
  // Whether an element lies in any segment.
  const Value& covered() const { return covered_; }
  Value reduce(const Value& x, const Operand& initial, const Combiner& combine) const {
    return scatter(full(dims_, x.dtype(), initial), ids_, x, addressing_, combine);
  }
  // Gives each element its segment's value.
  Value spread(const Value& each) const {
    require(each.dims() == dims_, "expected one value for each segment");
    return gather(each, ids_, addressing_);
  }
  // For each element, how many in its segment are `chosen`.
  Value count(const Value& chosen) const {
    return spread(reduce(chosen.to(i32), 0, std::plus<>()));
  }

 private:
  Value ids_, sizes_, covered_;
  Addressing addressing_;
  Dims dims_;
};

Value segment_reduce(const Tensor& data, const std::string& how, const Tensor& lengths,
                     const Tensor& indices, const Tensor& offsets, int64_t axis, bool unsafe,
                     const Tensor& initial) {
  require(!indices.defined(), "indices are not supported");
  const DType result = common_float({data}), wide = opmath(result);
  const Segments segments(data, lengths, offsets, axis, !unsafe);
  const Reduction reduction(how, wide);
  const Value total = segments.reduce(
      widen(data), initial.defined() ? initial.to(wide) : reduction.identity, reduction.combine);
  if (how != "mean") return total.to(result);
  return (total / maximum(segments.sizes(), initial.defined() ? 1 : 0).to(wide)).to(result);
}

Value segment_reduce_backward(const Tensor& grad, const Tensor& output, const Tensor& data,
                              const std::string& how, const Tensor& lengths, const Tensor& offsets,
                              int64_t axis, const Tensor& initial) {
  const DType result = common_float({grad, output, data}), wide = opmath(result);
  const Segments segments(data, lengths, offsets, axis, false);
  const Reduction reduction(how, wide);
  const Value x = widen(data), y = segments.spread(widen(output));
  Value g = segments.spread(widen(grad));
  if (how == "mean") {
    g = g / segments.spread(segments.sizes()).to(wide);
  } else if (how == "prod") {
    // These cannot be divided out of the product.
    const Value absorbs = (x == 0) | is_nan(x);
    const Value rest = segments.spread(segments.reduce(
        select(absorbs, 1, x), initial.defined() ? initial.to(wide) : reduction.identity,
        reduction.combine));
    g = g * select(absorbs, select(segments.count(absorbs) == 1, rest, y), y / x);
  } else if (how != "sum") {
    const Value wins = (x == y) | is_nan(x);
    g = select(wins, g / segments.count(wins).to(wide), 0);
  }
  return select(segments.covered(), g, 0).to(result);
}

const Lowerings lowerings{
    {"systole::repeat_interleave(Tensor repeats, int size) -> Tensor", repeat_interleave},
    {"segment_reduce", segment_reduce},
    {"_segment_reduce_backward", segment_reduce_backward},
};

}  // namespace

Value segment_ids(const Value& starts, int64_t size) {
  require(starts.dtype() == i64 || starts.dtype() == i32, "offsets must be int64 or int32");
  require(size <= INT32_MAX, "too many elements");
  const int64_t last = starts.rank() - 1;
  raise_if((starts < pad_dim(starts, 0, last, 1, -1)) | (starts > size), ErrorKind::runtime,
           concat("lengths must not be negative, and offsets must rise from 0 to at most ", size,
                  ", but one is {}"),
           starts);
  const Value marks = put_along(zeros(with(starts.dims(), last, size), i32), last, starts.to(i32),
                                full(starts.dims(), i32, 1), std::plus<>());
  return scan(marks, 0, last, std::plus<>()) - 1;
}

}  // namespace systole::lowering

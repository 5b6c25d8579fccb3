#include "lowering/core/view.h"

#include <algorithm>

namespace systole::lowering {
namespace {

// Pads or crops the last dimension to rows * width, and splits it in two.
Value fold(const Value& x, int64_t rows, int64_t width) {
  const int64_t last = x.rank() - 1;
  return reshape(pad_dim(x, 0, last, 0, rows * width - x.size(last)),
                 join(drop(x.dims(), {last}), {rows, width}));
}

// Splits the last dimension into `count` rows that start `stride` apart, each at least `width`
// long.
Value frames(const Value& x, int64_t count, int64_t stride, int64_t width) {
  if (width <= stride) return fold(x, count, stride);
  const int64_t last = x.rank() - 1, pieces = divide_up(width, stride);
  const int64_t copies = std::min(count, pieces), length = (count + pieces - 1) * stride;
  const Dims batch = drop(x.dims(), {last});
  // Copies laid end to end, and cut into rows one stride longer, each start one stride later.
  const Value repeated = broadcast_to(fold(x, 1, length), join(batch, {copies, length}));
  const Value shifted =
      fold(reshape(repeated, join(batch, {copies * length})), copies, length + stride);
  if (copies == count) return narrow(shifted, last + 1, 0, width);
  return reshape(move_dim(fold(shifted, count, stride), last, last + 1),
                 join(batch, {count, pieces * stride}));
}

Value as_real(const Value& x) {
  return is_complex(x.dtype()) ? stack({real(x), imag(x)}, x.rank()) : x;
}

Value as_bits(const Value& x) {
  const Value parts = as_real(x);
  return x.dtype() == pred ? x.to(u8) : bitcast(parts, unsigned_of_size(item_size(parts.dtype())));
}

// The elements along `dims` share one place in memory, which takes any of them that has changed.
Value merge_copies(const Value& now, const Value& before, const Dims& dims) {
  const Value changed = (now != before) & ~(is_nan(now) & is_nan(before));
  const Values merged = reduce({now, changed}, {scalar(now.dtype(), 0), scalar(pred, 0)}, dims,
                               [](const Values& a, const Values& b) -> Values {
                                 return {select(b[1], b[0], a[0]), a[1] | b[1]};
                               });
  const auto spread = [&](const Value& x) {
    return broadcast_in_dim(x, now.dims(), drop(range(now.rank()), dims));
  };
  return select(spread(merged[1]), spread(merged[0]), now);
}

}  // namespace

View::View(Type stored, DType dtype, Dims sizes, const Dims& strides)
    : stored_(std::move(stored)), view_{dtype, std::move(sizes)}, units_(stored_) {
  if (dtype != stored_.dtype) {
    const int unit = item_size(real_type(dtype));
    units_per_element_ = item_size(dtype) / unit;
    units_.dtype = unsigned_of_size(unit);
    if (item_size(real_type(stored_.dtype)) != unit) {
      units_.dims = {divide_up(stored_.bytes(), unit)};
    } else if (is_complex(stored_.dtype)) {
      units_.dims.push_back(2);
    }
  }
  index_dtype_ = index_type(units_.numel());

  for (int64_t dim = 0; dim < std::ssize(strides); ++dim) {
    if (view_.dims[dim] > 1 && strides[dim] != 0) order_.push_back(dim);
  }
  std::ranges::stable_sort(order_, [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  std::vector<Axis> axes;
  for (int64_t dim : order_) axes.push_back({view_.dims[dim], strides[dim] * units_per_element_});
  if (units_per_element_ > 1) axes.push_back({units_per_element_, 1});

  for (const Axis& axis : axes) {
    if (!merged_.empty() && merged_.back().stride == axis.size * axis.stride) {
      merged_.back() = {merged_.back().size * axis.size, axis.stride};
    } else {
      merged_.push_back(axis);
    }
  }
  for (size_t i = 0; i < merged_.size(); ++i) nested_ = nested_ && span(i + 1) <= merged_[i].stride;
  if (!nested_) return;
  // A flat storage stays flat: XLA would copy all of it between writes in different shapes.
  if (units_.dims.size() != 1 || merged_.size() != 1) add_box(axes, row_major_strides(units_.dims));
  add_box(merged_, {});
}

// The units from the first element to the last, of the axes from `depth` on.
int64_t View::span(size_t depth) const {
  int64_t span = 1;
  for (const Axis& axis : std::span(merged_).subspan(depth)) span += (axis.size - 1) * axis.stride;
  return span;
}

// Looks for a shape of the storage that has both these axes' strides and the given ones.
void View::add_box(const std::vector<Axis>& axes, Dims strides) {
  for (const Axis& axis : axes) strides.push_back(axis.stride);
  strides.push_back(1);
  std::ranges::sort(strides, std::greater<>());
  strides.erase(std::unique(strides.begin(), strides.end()), strides.end());
  Box box{.strides = strides};
  int64_t outer = units_.numel();
  for (int64_t stride : strides) {
    const auto axis = std::ranges::find(axes, stride, &Axis::stride);
    const int64_t size = axis == axes.end() ? 1 : axis->size;
    if (outer % stride != 0 || size > outer / stride) return;
    box.extents.push_back(outer / stride);
    box.sizes.push_back(size);
    outer = stride;
  }
  boxes_.push_back(std::move(box));
}

size_t View::locate(int64_t offset, std::vector<int32_t>& words) const {
  offset *= units_per_element_;
  const auto push = [&](int64_t index) {
    words.push_back(static_cast<int32_t>(index));
    if (index_dtype_ == i64) words.push_back(static_cast<int32_t>(index >> 32));
  };
  const size_t before = words.size();
  for (size_t form = 0; form < boxes_.size(); ++form) {
    const Box& box = boxes_[form];
    bool fits = true;
    for (size_t i = 0; i < box.sizes.size(); ++i) {
      const int64_t start = offset / box.strides[i] % box.extents[i];
      fits = fits && start + box.sizes[i] <= box.extents[i];
      if (box.sizes[i] < box.extents[i]) push(start);
    }
    if (fits) return form;
    words.resize(before);
  }
  push(offset);
  return boxes_.size();
}

Values View::starts(FragmentBuilder& builder, const Box& box) const {
  Values starts;
  for (size_t i = 0; i < box.sizes.size(); ++i) {
    starts.push_back(box.sizes[i] < box.extents[i] ? builder.scalar(index_dtype_, Folding::always)
                                                   : scalar(index_dtype_, 0));
  }
  return starts;
}

Value View::positions(const Value& offset) const {
  Dims dims;
  for (const Axis& axis : merged_) dims.push_back(axis.size);
  Value position = offset;
  for (int64_t i = 0; i < std::ssize(dims); ++i)
    position = position + iota(dims, i, index_dtype_) * merged_[i].stride;
  return reshape(position, {position.numel(), 1});
}

Value View::read_nest(Value window) const {
  for (size_t i = 0; i < merged_.size(); ++i)
    window = frames(window, merged_[i].size, merged_[i].stride, span(i + 1));
  return narrow(window, window.rank() - 1, 0, 1);
}

// Returns `window` with the elements that the axes from `depth` on address replaced.
Value View::write_nest(const Value& window, const Value& update, size_t depth) const {
  const int64_t last = window.rank() - 1;
  Value written;
  if (depth == merged_.size()) {
    written = reshape(update, with(window.dims(), last, 1));
  } else {
    const auto [size, stride] = merged_[depth];
    const Value rows = write_nest(fold(window, size, stride), update, depth + 1);
    written = narrow(reshape(rows, with(window.dims(), last, size * stride)), last, 0, span(depth));
  }
  return dynamic_update_slice(window, written, Values(window.rank(), scalar(i32, 0)));
}

Value View::to_units(const Value& stored) const {
  if (view_.dtype == stored_.dtype) return stored;
  Value bits = as_bits(stored);
  const int ratio = item_size(units_.dtype) / item_size(bits.dtype());
  if (ratio > 1) bits = fold(flatten(bits), units_.numel(), ratio);
  return reshape(bitcast(bits, units_.dtype), units_.dims);
}

Value View::to_view(const Value& elements) const {
  Value x = elements;
  const Dims dims = pick(view_.dims, order_);
  if (view_.dtype != stored_.dtype)
    x = view_.dtype == pred ? x.to(pred) : bitcast(x, real_type(view_.dtype));
  if (units_per_element_ > 1) {
    const Value pairs = reshape(x, join(dims, {2}));
    x = complex(narrow(pairs, pairs.rank() - 1, 0, 1), narrow(pairs, pairs.rank() - 1, 1, 1));
  }
  Dims logical = order_, permutation;
  std::ranges::sort(logical);
  for (int64_t dim : logical)
    permutation.push_back(std::ranges::find(order_, dim) - order_.begin());
  x = transpose(reshape(x, dims), permutation);
  return x.numel() == view_.numel() ? reshape(x, view_.dims)
                                    : broadcast_in_dim(x, view_.dims, logical);
}

Value View::from_view(const Value& view) const {
  // Along a broadcast dimension, every element is the same one.
  const Dims others = drop(range(view.rank()), order_);
  Value x = view;
  for (int64_t dim : others) x = narrow(x, dim, 0, 1);
  x = transpose(x, join(others, order_));
  return view_.dtype == stored_.dtype ? x : as_bits(x);
}

FragmentBuilder::Built View::reader(size_t form) const {
  FragmentBuilder builder;
  const Value units = to_units(builder.array(stored_));
  if (form < boxes_.size()) {
    const Box& box = boxes_[form];
    const Value elements =
        box.sizes == box.extents
            ? units
            : dynamic_slice(reshape(units, box.extents), starts(builder, box), box.sizes);
    return builder.finish({to_view(elements)});
  }
  const Value offset = builder.scalar(index_dtype_, Folding::always);
  const Value flat = flatten(units);
  // Overlapping windows are sliced too, unless that would copy far more than the view holds.
  const double budget = 4 * static_cast<double>(std::max(view_.numel(), span(0)));
  bool slices = true;
  double rows = 1;
  for (size_t i = 0; i < merged_.size(); ++i) {
    rows *= static_cast<double>(merged_[i].size);
    slices =
        slices && rows * static_cast<double>(std::max(span(i + 1), merged_[i].stride)) <= budget;
  }
  return builder.finish(
      {to_view(nested_ || slices ? read_nest(dynamic_slice(flat, {offset}, {span(0)}))
                                 : gather(flat, positions(offset), {{0}}))});
}

FragmentBuilder::Built View::writer(size_t form) const {
  FragmentBuilder builder;
  const Value units = to_units(builder.array(stored_));
  const Value view = builder.array(view_);
  const auto replacing = [&](const Value& elements) {
    if (product(pick(view_.dims, order_)) == view_.numel()) return from_view(view);
    return from_view(merge_copies(view, to_view(elements), drop(range(view.rank()), order_)));
  };
  Value result;
  if (form < boxes_.size()) {
    const Box& box = boxes_[form];
    const Value whole = reshape(units, box.extents);
    const Values corner = starts(builder, box);
    const Value update = replacing(dynamic_slice(whole, corner, box.sizes));
    result = box.sizes == box.extents
                 ? update
                 : dynamic_update_slice(whole, reshape(update, box.sizes), corner);
  } else if (const Value offset = builder.scalar(index_dtype_, Folding::always); nested_) {
    const Value window = dynamic_slice(flatten(units), {offset}, {span(0)});
    const Value update = replacing(read_nest(window));
    result = dynamic_update_slice(flatten(units), write_nest(window, update, 0), {offset});
  } else {
    const Value places = positions(offset);
    const Value update = replacing(gather(flatten(units), places, {{0}}));
    result = scatter(flatten(units), places, flatten(update), {{0}});
  }
  return builder.finish({reshape(result, units_.dims)});
}

}  // namespace systole::lowering

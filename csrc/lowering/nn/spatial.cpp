#include "lowering/nn/spatial.h"

#include <algorithm>

#include "lowering/core/forms.h"

namespace systole::lowering {
namespace {

// The order that moves `count` dimensions from `dim` to the front.
Dims to_front(int64_t rank, int64_t dim, int64_t count) {
  const Dims moved = range(dim, dim + count);
  return join(moved, drop(range(rank), moved));
}

// The shape that gives each tile dimensions of its own: [..., tile 0, within 0, tile 1, ...].
Dims tiled_dims(const Value& x, const Dims& tiles, const Dims& within) {
  return join(pick(x.dims(), range(x.rank() - std::ssize(tiles))), interleaved(tiles, within));
}

}  // namespace

void require_image(const Value& x, int64_t rank) {
  require((x.rank() == rank + 1 || x.rank() == rank + 2) && product(spatial_dims(x, rank + 1)) > 0,
          x.type(), " is not an image of ", rank, " dimensions");
}

Dims spatial_dims(const Value& x, int64_t rank) {
  require(x.rank() >= rank, x.type(), " has too few dimensions");
  return pick(x.dims(), range(x.rank() - rank, x.rank()));
}

Dims with_spatial(const Value& x, const Dims& sizes) {
  return join(pick(x.dims(), range(x.rank() - std::ssize(sizes))), sizes);
}

Dims per_dim(const Dims& list, int64_t rank) {
  require(list.size() == 1 || std::ssize(list) == rank, "expected 1 or ", rank, " numbers");
  return list.size() == 1 ? Dims(rank, list[0]) : list;
}

Dims for_all_dims(const Value& x, const Dims& list, int64_t fill) {
  return join(Dims(x.rank() - list.size(), fill), list);
}

Dims interleaved(const Dims& a, const Dims& b) {
  Dims both;
  for (size_t i = 0; i < a.size(); ++i) both.insert(both.end(), {a[i], b[i]});
  return both;
}

void Sliding::resolve(bool ceil_mode) {
  for (Dims* list : {&kernel, &stride, &padding, &dilation}) {
    *list = per_dim(*list, rank());
    const auto [least, most] = std::ranges::minmax(*list);
    require(least >= (list == &padding ? 0 : 1) && most <= INT32_MAX,
            "a kernel size, stride, padding or dilation is out of range");
  }
  for (int64_t i = 0; i < rank(); ++i) {
    if (std::ssize(output) == i) {
      const int64_t room = input[i] + 2 * padding[i] - span(i) + (ceil_mode ? stride[i] - 1 : 0);
      require(room >= 0, "the kernel is larger than the padded input");
      const int64_t last = room / stride[i];
      output.push_back(ceil_mode && last * stride[i] >= input[i] + padding[i] ? last : last + 1);
    }
    require(output[i] > 0, "the output would be empty");
    // A lone window has no stride, and this one keeps every intermediate small.
    if (output[i] == 1) stride[i] = kernel[i];
  }
}

Dims Sliding::overhang() const {
  Dims beyond;
  for (int64_t i = 0; i < rank(); ++i)
    beyond.push_back((output[i] - 1) * stride[i] + span(i) - padding[i] - input[i]);
  return beyond;
}

bool Sliding::tiles() const {
  return kernel == stride && padding == Dims(rank()) && dilation == Dims(rank(), 1) &&
         std::ranges::max(overhang()) <= 0;
}

std::optional<Sliding> tiling(const Dims& input, const Dims& output) {
  Dims kernel;
  for (size_t i = 0; i < input.size(); ++i) {
    if (input[i] == 0 || output[i] == 0 || input[i] % output[i] != 0) return std::nullopt;
    kernel.push_back(input[i] / output[i]);
  }
  return Sliding{input, kernel, kernel, Dims(input.size()), Dims(input.size(), 1), output};
}

Values Forms::reduce_windows(Values inputs, const Values& initial, const Sliding& sliding,
                             const Reducer& reducer) const {
  const Value model = inputs[0];
  Dims high = for_all_dims(model, sliding.overhang(), 0), covered = model.dims();
  for (int64_t i = 0; i < model.rank(); ++i) {
    covered[i] += std::min<int64_t>(high[i], 0);
    high[i] = std::max<int64_t>(high[i], 0);
  }
  for (Value& x : inputs) x = cropped(x, covered);
  if (!sliding.tiles()) {
    return reduce_window(
        inputs, initial,
        {for_all_dims(model, sliding.kernel, 1), for_all_dims(model, sliding.stride, 1),
         for_all_dims(model, sliding.padding, 0), high, for_all_dims(model, sliding.dilation, 1)},
        reducer);
  }
  for (Value& x : inputs) x = reshape(x, tiled_dims(model, sliding.output, sliding.kernel));
  Dims within;
  for (int64_t i = 0; i < sliding.rank(); ++i)
    within.push_back(model.rank() - sliding.rank() + 2 * i + 1);
  return reduce(inputs, initial, within, reducer);
}

Value sum_windows(const Value& x, const Sliding& sliding) {
  return forms().reduce_windows(
      {x}, {scalar(x.dtype(), 0)}, sliding,
      [](const Values& a, const Values& b) { return Values{a[0] + b[0]}; })[0];
}

Value spread_windows(const Value& x, const Sliding& sliding) {
  const Dims overhang = sliding.overhang(), ones(sliding.rank(), 1);
  Dims low, high, gaps, covered;
  for (int64_t i = 0; i < sliding.rank(); ++i) {
    const int64_t margin = sliding.tiles() ? 0 : sliding.kernel[i] - 1;
    low.push_back(margin - sliding.padding[i]);
    high.push_back(margin - overhang[i]);
    gaps.push_back(sliding.stride[i] - 1);
    covered.push_back(sliding.input[i] + overhang[i]);
  }
  low = for_all_dims(x, low, 0);
  high = for_all_dims(x, high, 0);
  if (sliding.tiles()) {
    const Value repeated = broadcast_to(reshape(x, tiled_dims(x, sliding.output, ones)),
                                        tiled_dims(x, sliding.output, sliding.kernel));
    return pad(reshape(repeated, with_spatial(x, covered)), 0, low, high);
  }
  const Value spaced = pad(x, 0, low, high, for_all_dims(x, gaps, 0));
  return sum_windows(spaced, {spatial_dims(spaced, sliding.rank()), sliding.kernel, ones,
                              Dims(sliding.rank()), ones, sliding.input});
}

Value take_slices(const Value& x, int64_t dim, const Value& index) {
  const Value taken = gather(x, unsqueeze(index, index.rank()), {{dim}});
  return transpose(taken, inverse_permutation(to_front(taken.rank(), dim, index.rank())));
}

Value add_slices(const Value& slices, int64_t dim, const Value& index, int64_t size) {
  const Value updates = transpose(slices, to_front(slices.rank(), dim, index.rank()));
  const Dims dims = inserted(drop(updates.dims(), range(index.rank())), dim, size);
  return forms().put_slices(zeros(dims, slices.dtype()), unsqueeze(index, index.rank()), updates,
                            {dim}, std::plus<>());
}

}  // namespace systole::lowering

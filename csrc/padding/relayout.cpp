#include "padding/relayout.h"

#include "hlo/movement.h"

namespace systole::padding {
namespace {

using hlo::Value;
using Built = hlo::FragmentBuilder::Built;

const Memos::Kind<Built> kRelayouts(8 << 20, [](const Built& built) {
  return built.fragment->host_bytes();
});

Axes axes_of(const Type& type, const LayoutPtr& layout) {
  if (layout) return layout->axes;
  Axes axes;
  for (int64_t size : type.dims) axes.push_back(exact(size));
  return axes;
}

// For each place along `to`, where its element lies along `from`. Places of padding get any number.
Value source_places(hlo::FragmentBuilder& builder, const Axis& from, const Axis& to) {
  const auto sizes_of = [&](const Axis& axis) {
    hlo::Values sizes;
    for (const Factor& factor : axis)
      sizes.push_back(factor.varies ? builder.scalar(i32) : hlo::scalar(i32, factor.size));
    return sizes;
  };
  const auto bounds_of = [](const Axis& axis) {
    hlo::Values bounds;
    for (const Factor& factor : axis) bounds.push_back(hlo::scalar(i32, factor.bound));
    return bounds;
  };
  // Keeps a number's digits, and changes the base of each.
  const auto rebase = [](Value number, const hlo::Values& bases, const hlo::Values& new_bases) {
    Value result = hlo::scalar(i32, 0), weight = hlo::scalar(i32, 1);
    for (size_t i = bases.size(); i-- > 1;) {
      result = result + number % bases[i] * weight;
      number = number / bases[i];
      weight = weight * new_bases[i];
    }
    return result + number * weight;
  };
  const hlo::Values from_sizes = sizes_of(from), to_sizes = sizes_of(to);
  const Value dense = rebase(hlo::iota({bound_of(to)}, 0), bounds_of(to), to_sizes);
  return rebase(dense, from_sizes, bounds_of(from));
}

}  // namespace

Padded relayout(const Type& type, const LayoutPtr& from, const LayoutPtr& to, Memos& memos) {
  const Axes before = axes_of(type, from), after = axes_of(type, to);
  std::vector<bool> is_gathered;
  std::vector<int32_t> sizes;
  auto key = CacheKey::of(type.dtype);
  for (size_t dim = 0; dim < before.size(); ++dim) {
    is_gathered.push_back(before[dim] != after[dim] &&
                          !(is_contiguous(before[dim]) && is_contiguous(after[dim])));
    for (const Axis* axis : {&before[dim], &after[dim]}) {
      key.add(is_gathered.back(), axis->size());
      for (const Factor& factor : *axis) {
        key.add(factor.bound, factor.varies);
        if (is_gathered.back() && factor.varies) sizes.push_back(static_cast<int32_t>(factor.size));
      }
    }
  }
  const auto built = memos.get(kRelayouts, key, [&] {
    hlo::FragmentBuilder builder;
    Value x = builder.array({type.dtype, bounds_of(before)});
    for (int64_t dim = 0; dim < std::ssize(before); ++dim) {
      if (is_gathered[dim]) {
        const Value places = hlo::unsqueeze(source_places(builder, before[dim], after[dim]), 1);
        x = hlo::move_dim(hlo::gather(x, places, {{dim}}), 0, dim);
      } else if (const int64_t more = bound_of(after[dim]) - bound_of(before[dim]); more != 0) {
        x = hlo::pad_dim(x, 0, dim, 0, more);
      }
    }
    return std::make_shared<Built>(builder.finish({x}));
  });
  Padded padded{built->fragment, {}, {from}, {to}};
  for (int used : built->scalars) padded.words.push_back(sizes[used]);
  return padded;
}

}  // namespace systole::padding

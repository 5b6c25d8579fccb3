#include "padding/variation.h"

#include <algorithm>
#include <cmath>

#include "hlo/attributes.h"

namespace systole::padding {
namespace {

using namespace hlo;

// The two ways to make a Variation, which share a cache.
enum class Method : uint8_t { compared, guessed };

const Memos::Kind<Variation> kVariations(64 << 20, [](const Variation& variation) {
  return variation.host_bytes();
});

// The factors of `shape` that lie under the dimension that has `before` elements in front of it.
// Empty if that would split one that varies.
Axis factors_under(const Axis& shape, int64_t before, int64_t size) {
  Axis under;
  int64_t begin = 1;
  for (const Factor& factor : shape) {
    const int64_t low = std::max(begin, before),
                  high = std::min(begin * factor.size, before * size);
    if (low < high) {
      const int64_t part = high / low;
      if (high % low != 0 || factor.size % part != 0 || (factor.varies && part != factor.size))
        return {};
      under.push_back({part, part, factor.varies});
    }
    begin *= factor.size;
  }
  return size_of(under) == size ? under : Axis{};
}

// Notes each varying dimension of `whole` that a reshape makes from several dimensions of `parts`.
void find_products(const Axis& whole, const Axis& parts, std::map<int64_t, Axis>& products) {
  int64_t before = 1;
  for (const Factor& dim : whole) {
    const Axis under = dim.varies ? factors_under(parts, before, dim.size) : Axis{};
    if (under.size() > 1 && varies(under)) products.emplace(dim.size, under);
    before *= dim.size;
  }
}

VariationPtr finish(const Fragment& fragment, Varying varying, const Dims& changed_scalars,
                    const Variation* earlier) {
  varying.numbers.resize(fragment.skeleton->numbers.size());
  varying.scalars.resize(fragment.scalars.size());
  for (int64_t slot : changed_scalars) varying.scalars[slot] = true;
  const std::hash<std::vector<bool>> hash;
  varying.hash = static_cast<int64_t>(hash(varying.numbers) * 31 + hash(varying.scalars));
  const bool same = earlier != nullptr && earlier->varying->hash == varying.hash;
  return std::make_shared<Variation>(
      fragment, same ? earlier->varying : std::make_shared<const Varying>(std::move(varying)));
}

// Whether a constant is one of the sizes, or its reciprocal.
bool stands_for_size(const attr::Constant& constant, const std::set<int64_t>& sizes) {
  if (!is_float(constant.dtype)) return sizes.contains(constant.bits);
  const double value = float_value(constant);
  return std::ranges::any_of(sizes, [&](int64_t whole) {
    const auto size = static_cast<double>(whole);
    return value == size || std::abs(value * size - 1) < 1e-6;
  });
}

}  // namespace

Variation::Variation(const Fragment& fragment, std::shared_ptr<const Varying> given)
    : varying(std::move(given)) {
  const std::vector<Type>& types = fragment.function.types;
  const std::vector<int32_t>& offsets = fragment.skeleton->offsets;
  const auto shape_of = [&](Id id) {
    Axis shape;
    for (size_t offset = offsets[id]; int64_t size : types[id].dims)
      shape.push_back({size, size, varying->numbers[offset++]});
    return shape;
  };
  for (Id id = 0; id < std::ssize(types); ++id) {
    for (size_t dim = 0; offsets[id] >= 0 && dim < types[id].dims.size(); ++dim) {
      if (varying->numbers[offsets[id] + dim]) sizes.insert(types[id].dims[dim]);
    }
  }
  if (sizes.empty() || !fragment.skeleton->can_pad) return;
  for_each_instruction(fragment.function.body, [&](const Instruction& instruction) {
    const Id result = instruction.results[0];
    const Axis shape = shape_of(result);
    if (!varies(shape)) return;
    if (traits(instruction.opcode).takes_work()) bytes += types[result].bytes();
    if (instruction.opcode != Opcode::reshape || types[result].numel() == 0) return;
    const Axis before = shape_of(instruction.operands[0]);
    find_products(shape, before, products);
    find_products(before, shape, products);
  });
}

int64_t Variation::host_bytes() const {
  constexpr size_t kBytesPerSize = 48, kBytesPerProduct = 160;
  return static_cast<int64_t>(sizeof(Variation) + sizeof(Varying) + varying->numbers.size() / 8 +
                              sizes.size() * kBytesPerSize + products.size() * kBytesPerProduct);
}

VariationPtr compare(const Fragment& fragment, const Skeleton& first, const Variation* earlier,
                     const Dims& changed_scalars, Memos& memos) {
  const auto key = CacheKey::of(fragment.digest, Method::compared, first.hash,
                                earlier != nullptr ? earlier->varying->hash : 0, changed_scalars);
  return memos.get(kVariations, key, [&] {
    Varying varying = earlier != nullptr ? *earlier->varying : Varying{};
    const Dims& numbers = fragment.skeleton->numbers;
    varying.numbers.resize(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (numbers[i] != first.numbers.at(i)) varying.numbers[i] = true;
    }
    return finish(fragment, std::move(varying), changed_scalars, earlier);
  });
}

VariationPtr guess(const Fragment& fragment, const std::set<int64_t>& sizes,
                   const Dims& changed_scalars, Memos& memos) {
  const auto key =
      CacheKey::of(fragment.digest, Method::guessed, sizes.size(), sizes, changed_scalars);
  return memos.get(kVariations, key, [&] {
    const Skeleton& skeleton = *fragment.skeleton;
    Varying varying;
    for (int64_t number : skeleton.numbers) varying.numbers.push_back(sizes.contains(number));
    for_each_instruction(fragment.function.body, [&](const Instruction& instruction) {
      if (!skeleton.can_pad || instruction.opcode != Opcode::constant ||
          size_fields(instruction).empty())
        return;
      varying.numbers[skeleton.offsets[instruction.results[0]]] =
          stands_for_size(attributes_of<attr::Constant>(instruction), sizes);
    });
    return finish(fragment, std::move(varying), changed_scalars, nullptr);
  });
}

}  // namespace systole::padding

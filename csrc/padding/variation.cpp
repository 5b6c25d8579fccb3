#include "padding/variation.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "hlo/attributes.h"

namespace systole::padding {
namespace {

using namespace hlo;

// The two ways to make a Variation, which share a cache.
enum class Method : uint8_t { compared, guessed };

const Memos::Kind<Variation> kVariations(64 << 20, [](const Variation& variation) {
  return variation.host_bytes();
});

bool varies(const Extents& shape) {
  return std::ranges::any_of(shape, [](const Extent& dim) { return dim.symbol != kFixed; });
}

Extents shape_of(const Fragment& fragment, const Varying& varying, Id id) {
  Extents shape;
  for (size_t offset = fragment.skeleton->offsets[id];
       int64_t size : fragment.function.types[id].dims)
    shape.push_back({size, varying.symbols[offset++]});
  return shape;
}

// The factors of `shape` that lie under the dimension that has `before` elements in front of it.
// Empty if that would split one that varies.
Extents factors_under(const Extents& shape, int64_t before, int64_t size) {
  Extents under;
  int64_t begin = 1, total = 1;
  for (const Extent& factor : shape) {
    const int64_t low = std::max(begin, before),
                  high = std::min(begin * factor.size, before * size);
    if (low < high) {
      const int64_t part = high / low;
      if (high % low != 0 || factor.size % part != 0 ||
          (factor.symbol != kFixed && part != factor.size))
        return {};
      under.push_back({part, factor.symbol});
      total *= part;
    }
    begin *= factor.size;
  }
  return total == size ? under : Extents{};
}

// Notes each varying dimension of `whole` that a reshape makes from several dimensions of `parts`.
void find_products(const Extents& whole, const Extents& parts,
                   std::map<Symbol, Extents>& products) {
  int64_t before = 1;
  for (const Extent& dim : whole) {
    const Extents under = dim.symbol != kFixed ? factors_under(parts, before, dim.size) : Extents{};
    if (under.size() > 1 && varies(under)) products.emplace(dim.symbol, under);
    before *= dim.size;
  }
}

// Adds `each` for every element of `shape`, if that varies.
void add_work(WorkBySize& work, const Extents& shape, Work each) {
  std::vector<Symbol> symbols;
  double count = 1;
  for (const Extent& dim : shape) {
    if (dim.symbol != kFixed) {
      symbols.push_back(dim.symbol);
    } else {
      count *= static_cast<double>(dim.size);
    }
  }
  if (symbols.empty()) return;
  std::ranges::sort(symbols);
  Work& total = work[symbols];
  total = {total.bytes + count * each.bytes, total.flops + count * each.flops};
}

// The dimensions of its second operand that a product or a convolution sums over.
Dims summed_dims(const Instruction& instruction, int64_t rank) {
  return instruction.opcode == Opcode::dot_general
             ? attributes_of<attr::Dot>(instruction).contraction.right
             : range(rank - 1);
}

// Splits the earlier symbols by the present values.
std::vector<Symbol> symbols_for(const Fragment& fragment, const Skeleton& first,
                                const Varying& varying, const Varying* earlier) {
  const Skeleton& skeleton = *fragment.skeleton;
  std::vector<bool> is_dim(skeleton.numbers.size());
  for (size_t id = 0; id < skeleton.offsets.size(); ++id) {
    if (skeleton.offsets[id] >= 0)
      std::fill_n(is_dim.begin() + skeleton.offsets[id], fragment.function.types[id].dims.size(),
                  true);
  }
  std::vector<Symbol> symbols(is_dim.size(), kFixed);
  std::map<std::array<int64_t, 3>, Symbol> known;
  for (size_t i = 0; i < symbols.size(); ++i) {
    if (!is_dim[i] || !varying.numbers[i]) continue;
    const Symbol old = earlier != nullptr && !earlier->guessed[i] ? earlier->symbols[i] : kFixed;
    symbols[i] =
        known.try_emplace({old, first.numbers[i], skeleton.numbers[i]}, known.size()).first->second;
  }
  return symbols;
}

VariationPtr finish(const Fragment& fragment, const Skeleton& first, Varying varying,
                    const Dims& changed_scalars, const Variation* earlier) {
  varying.scalars.resize(fragment.scalars.size());
  for (int64_t slot : changed_scalars) varying.scalars[slot] = true;
  varying.symbols =
      symbols_for(fragment, first, varying, earlier != nullptr ? earlier->varying.get() : nullptr);
  const std::hash<std::vector<bool>> hash;
  varying.hash =
      static_cast<int64_t>(KeyHash()(CacheKey::of(hash(varying.numbers), hash(varying.guessed),
                                                  hash(varying.scalars), varying.symbols)
                                         .view()));
  const bool same = earlier != nullptr && earlier->varying->hash == varying.hash;
  return std::make_shared<Variation>(
      fragment, same ? earlier->varying : std::make_shared<const Varying>(std::move(varying)));
}

// The numbers that a fragment may derive from the dimensions that are `guessed`: their neighbours,
// and how many elements a reduction takes.
std::set<int64_t> derived_sizes(const Fragment& fragment, const std::vector<bool>& guessed) {
  const Skeleton& skeleton = *fragment.skeleton;
  std::set<int64_t> sizes;
  const auto add = [&](int64_t size) { sizes.insert({size, std::max<int64_t>(size - 1, 2)}); };
  for (size_t i = 0; i < guessed.size(); ++i) {
    if (guessed[i]) add(skeleton.numbers[i]);
  }
  for_each_instruction(fragment.function.body, [&](const Instruction& instruction) {
    if (instruction.opcode != Opcode::reduce) return;
    const Id id = instruction.operands[0];
    const Dims& dims = attributes_of<attr::Reduce>(instruction).dims;
    if (std::ranges::any_of(dims, [&](int64_t dim) { return guessed[skeleton.offsets[id] + dim]; }))
      add(product(pick(fragment.function.types[id].dims, dims)));
  });
  return sizes;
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

// Of the numbers that are no dimensions.
void guess_fields(const Fragment& fragment, const Block& block, const std::set<int64_t>& sizes,
                  Varying& varying) {
  const Skeleton& skeleton = *fragment.skeleton;
  for (const Instruction& instruction : block.instructions) {
    // The other rules take regions that combine two elements, in which nothing may vary.
    const PaddingRule rule = traits(instruction.opcode).padding;
    if (rule == PaddingRule::as_data) {
      for (const Block& region : instruction.regions)
        guess_fields(fragment, region, sizes, varying);
    }
    if (rule == PaddingRule::convolution) continue;
    const Id last = instruction.results.back();
    size_t offset = skeleton.offsets[last] + fragment.function.types[last].dims.size();
    for (std::span<const int64_t> field : size_fields(instruction)) {
      for (int64_t number : field) {
        if (rule == PaddingRule::constant) {
          // To take back a wrong guess at a constant would cost a compile, and gain nothing.
          varying.numbers[offset] =
              stands_for_size(attributes_of<attr::Constant>(instruction), sizes);
        } else {
          varying.numbers[offset] = varying.guessed[offset] = sizes.contains(number);
        }
        ++offset;
      }
    }
  }
}

}  // namespace

Variation::Variation(const Fragment& fragment, std::shared_ptr<const Varying> given)
    : varying(std::move(given)) {
  for (int64_t i = 0; i < std::ssize(varying->symbols); ++i) {
    if (varying->symbols[i] != std::ssize(sizes)) continue;
    sizes.push_back(fragment.skeleton->numbers[i]);
    offsets.push_back(i);
  }
  if (sizes.empty() || !fragment.skeleton->can_pad) return;
  for_each_instruction(fragment.function.body, [&](const Instruction& instruction) {
    const Type& type = fragment.function.types[instruction.results[0]];
    Extents shape = shape_of(fragment, *varying, instruction.results[0]);
    if (traits(instruction.opcode).takes_work())
      add_work(work, shape, {.bytes = static_cast<double>(item_size(type.dtype))});
    if (traits(instruction.opcode).algebra == Algebra::contraction) {
      const Extents right = shape_of(fragment, *varying, instruction.operands[1]);
      for (int64_t dim : summed_dims(instruction, std::ssize(right))) shape.push_back(right[dim]);
      add_work(work, shape, {.flops = 2});
    } else if (instruction.opcode == Opcode::reshape && varies(shape) && type.numel() > 0) {
      const Extents before = shape_of(fragment, *varying, instruction.operands[0]);
      find_products(shape, before, products);
      find_products(before, shape, products);
    }
  });
}

int64_t Variation::host_bytes() const {
  constexpr size_t kBytesPerNumber = 5, kBytesPerEntry = 160;
  return static_cast<int64_t>(sizeof(Variation) + sizeof(Varying) +
                              varying->numbers.size() * kBytesPerNumber +
                              (sizes.size() + products.size() + work.size()) * kBytesPerEntry);
}

VariationPtr compare(const Fragment& fragment, const Skeleton& first, const Variation* earlier,
                     bool keeps_guesses, const Dims& changed_scalars, Memos& memos) {
  const auto key =
      CacheKey::of(fragment.digest, Method::compared, first.hash,
                   earlier != nullptr ? earlier->varying->hash : 0, keeps_guesses, changed_scalars);
  return memos.get(kVariations, key, [&] {
    Varying varying = earlier != nullptr ? *earlier->varying : Varying{};
    const Dims& numbers = fragment.skeleton->numbers;
    varying.numbers.resize(numbers.size());
    varying.guessed.resize(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) {
      const bool differs = numbers[i] != first.numbers.at(i);
      if (differs || (varying.guessed[i] && !keeps_guesses)) {
        varying.numbers[i] = differs;
        varying.guessed[i] = false;
      }
    }
    return finish(fragment, first, std::move(varying), changed_scalars, earlier);
  });
}

VariationPtr guess(const Fragment& fragment, const Dims& offsets, const Dims& changed_scalars,
                   Memos& memos) {
  const auto key =
      CacheKey::of(fragment.digest, Method::guessed, offsets.size(), offsets, changed_scalars);
  return memos.get(kVariations, key, [&] {
    const Skeleton& skeleton = *fragment.skeleton;
    Varying varying;
    varying.guessed.resize(skeleton.numbers.size());
    for (int64_t offset : offsets) varying.guessed[offset] = true;
    varying.numbers = varying.guessed;
    if (skeleton.can_pad)
      guess_fields(fragment, fragment.function.body, derived_sizes(fragment, varying.guessed),
                   varying);
    return finish(fragment, skeleton, std::move(varying), changed_scalars, nullptr);
  });
}

}  // namespace systole::padding

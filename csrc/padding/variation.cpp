#include "padding/variation.h"

#include <algorithm>
#include <bit>

#include "base/memo.h"

namespace systole::padding {
namespace {

using hlo::Block;
using hlo::Id;
using hlo::Instruction;

auto& variations = *new Memo<Variation>(8192);

template <class Visit>
void for_each_instruction(const Block& block, const Visit& visit) {
  for (const Instruction& instruction : block.instructions) {
    visit(instruction);
    for (const Block& region : instruction.regions) for_each_instruction(region, visit);
  }
}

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

void find_products(const Axis& whole, const Axis& parts, std::map<int64_t, Axis>& products) {
  int64_t before = 1;
  for (const Factor& dim : whole) {
    const Axis under = dim.varies ? factors_under(parts, before, dim.size) : Axis{};
    if (under.size() > 1 && varies(under)) products.emplace(dim.size, under);
    before *= dim.size;
  }
}

VariationPtr finish(const hlo::Fragment& fragment, Marks marks, const Dims& changed_scalars,
                    const Variation* earlier) {
  marks.numbers.resize(fragment.outline->numbers.size());
  marks.scalars.resize(fragment.scalars.size());
  for (int64_t slot : changed_scalars) marks.scalars[slot] = true;
  const std::hash<std::vector<bool>> hash;
  marks.hash = static_cast<int64_t>(hash(marks.numbers) * 31 + hash(marks.scalars));
  const bool same = earlier != nullptr && earlier->marks->hash == marks.hash;
  return std::make_shared<Variation>(
      fragment, same ? earlier->marks : std::make_shared<const Marks>(std::move(marks)));
}

// Whether a constant is one of the sizes, or its reciprocal.
bool stands_for_size(int64_t bits, DType dtype, const std::set<int64_t>& sizes) {
  if (!is_float(dtype)) return sizes.contains(bits);
  const double value = dtype == f64 ? std::bit_cast<double>(bits)
                                    : std::bit_cast<float>(static_cast<uint32_t>(bits));
  return std::ranges::any_of(sizes, [&](int64_t whole) {
    const auto size = static_cast<double>(whole);
    return value == size || std::abs(value * size - 1) < 1e-6;
  });
}

}  // namespace

bool takes_no_work(const Instruction& instruction) {
  const std::string_view name = instruction.name;
  return name == "broadcast_in_dim" || name == "reshape" || name == "transpose" || name == "iota" ||
         name == "optimization_barrier";
}

Variation::Variation(const hlo::Fragment& fragment, std::shared_ptr<const Marks> given)
    : marks(std::move(given)) {
  const std::vector<Type>& types = fragment.function.types;
  const std::vector<int32_t>& places = fragment.outline->places;
  const auto shape_of = [&](Id id) {
    Axis shape;
    for (size_t place = places[id]; int64_t size : types[id].dims)
      shape.push_back({size, size, marks->numbers[place++]});
    return shape;
  };
  for (Id id = 0; id < std::ssize(types); ++id) {
    for (size_t dim = 0; places[id] >= 0 && dim < types[id].dims.size(); ++dim) {
      if (marks->numbers[places[id] + dim]) sizes.insert(types[id].dims[dim]);
    }
  }
  if (sizes.empty() || !fragment.outline->can_pad) return;
  for_each_instruction(fragment.function.body, [&](const Instruction& instruction) {
    const Id result = instruction.results[0];
    const Axis shape = shape_of(result);
    if (!varies(shape)) return;
    if (!takes_no_work(instruction)) bytes += types[result].bytes();
    if (instruction.name != "reshape" || types[result].numel() == 0) return;
    const Axis before = shape_of(instruction.operands[0]);
    find_products(shape, before, products);
    find_products(before, shape, products);
  });
}

VariationPtr compare(const hlo::Fragment& fragment, const hlo::Outline& first,
                     const Variation* earlier, const Dims& changed_scalars) {
  const Dims key = join({fragment.digest[0], fragment.digest[1], static_cast<int64_t>(first.hash),
                         earlier != nullptr ? earlier->marks->hash : 0},
                        changed_scalars);
  return variations.get(key, [&] {
    Marks marks = earlier != nullptr ? *earlier->marks : Marks{};
    const Dims& numbers = fragment.outline->numbers;
    marks.numbers.resize(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (numbers[i] != first.numbers.at(i)) marks.numbers[i] = true;
    }
    return finish(fragment, std::move(marks), changed_scalars, earlier);
  });
}

VariationPtr guess(const hlo::Fragment& fragment, const std::set<int64_t>& sizes,
                   const Dims& changed_scalars) {
  Dims key{-std::ssize(sizes), fragment.digest[0], fragment.digest[1]};
  key.insert(key.end(), sizes.begin(), sizes.end());
  return variations.get(join(key, changed_scalars), [&] {
    const hlo::Outline& outline = *fragment.outline;
    Marks marks;
    for (int64_t number : outline.numbers) marks.numbers.push_back(sizes.contains(number));
    for_each_instruction(fragment.function.body, [&](const Instruction& instruction) {
      if (!outline.can_pad || instruction.name != "constant") return;
      const Id id = instruction.results[0];
      for (const Dims& bits : instruction.attributes.lists) {
        marks.numbers[outline.places[id]] =
            stands_for_size(bits[0], fragment.function.types[id].dtype, sizes);
      }
    });
    return finish(fragment, std::move(marks), changed_scalars, nullptr);
  });
}

}  // namespace systole::padding

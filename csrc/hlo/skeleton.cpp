#include "hlo/skeleton.h"

#include <algorithm>

#include "base/cache_key.h"
#include "hlo/attributes.h"

namespace systole::hlo {
namespace {

// The fields that hold sizes, offsets or a constant. Nothing in any other is ever taken to vary.
template <class Number, class AnyAttributes>
std::vector<std::span<Number>> size_fields_in(AnyAttributes* attributes) {
  if (auto* a = std::get_if<attr::Constant>(attributes); a && a->dtype != pred)
    return {std::span(&a->bits, 1)};
  if (auto* a = std::get_if<attr::Convolution>(attributes)) return {a->window.low, a->window.high};
  if (auto* a = std::get_if<attr::DynamicSlice>(attributes)) return {a->sizes};
  if (auto* a = std::get_if<attr::Fft>(attributes)) return {std::span(&a->length, 1)};
  if (auto* a = std::get_if<attr::Gather>(attributes)) return {a->slice_sizes};
  if (auto* a = std::get_if<attr::Pad>(attributes)) return {a->low, a->high};
  if (auto* a = std::get_if<attr::ReduceWindow>(attributes))
    return {a->window.sizes, a->window.low, a->window.high};
  if (auto* a = std::get_if<attr::Slice>(attributes)) return {a->starts, a->limits};
  if (auto* a = std::get_if<attr::TopK>(attributes)) return {std::span(&a->k, 1)};
  return {};
}

bool can_pad_all(const Block& block) {
  return std::ranges::all_of(block.instructions, [](const Instruction& instruction) {
    return traits(instruction.opcode).padding != PaddingRule::none &&
           std::ranges::all_of(instruction.regions, can_pad_all);
  });
}

class SkeletonWriter {
 public:
  SkeletonWriter(const Function& function, Skeleton& skeleton)
      : function_(function), skeleton_(skeleton), order_(function.types.size(), -1) {}

  void add(const Block& block, bool with_instructions = true) {
    for (Id id : block.parameters) define(id);
    for (size_t i = 0; with_instructions && i < block.instructions.size(); ++i)
      add(block.instructions[i]);
    structure.push_back(-1);
    for (Id id : block.results) {
      if (order_[id] < 0) define(id);
      structure.push_back(order_[id]);
    }
  }

  Dims structure;

 private:
  void define(Id id) {
    const Type& type = function_.types[id];
    order_[id] = defined_++;
    structure.push_back(static_cast<int64_t>(type.dtype) + 256 * std::ssize(type.dims));
    skeleton_.offsets[id] = static_cast<int32_t>(skeleton_.numbers.size());
    skeleton_.numbers.insert(skeleton_.numbers.end(), type.dims.begin(), type.dims.end());
  }

  void add(const Instruction& instruction) {
    structure.push_back(static_cast<int64_t>(instruction.opcode) +
                        256 * static_cast<int64_t>(instruction.hint));
    for (Id id : instruction.operands) structure.push_back(order_[id]);
    for (Id id : instruction.results) define(id);
    if (instruction.attributes) split(*instruction.attributes);
    for (const Block& region : instruction.regions) add(region);
  }

  // The size fields are numbers, and the text of what is left is structure.
  void split(Attributes attributes) {
    for (std::span<int64_t> field : size_fields_in<int64_t>(&attributes)) {
      skeleton_.numbers.insert(skeleton_.numbers.end(), field.begin(), field.end());
      std::ranges::fill(field, 0);
    }
    std::string text;
    print_attributes(attributes, text);
    structure.push_back(static_cast<int64_t>(std::hash<std::string>()(text)));
  }

  const Function& function_;
  Skeleton& skeleton_;
  // By Id, the order of definition. Ids themselves also count the values that were pruned.
  std::vector<int64_t> order_;
  int64_t defined_ = 0;
};

}  // namespace

Skeleton::Skeleton(const Function& function)
    : can_pad(can_pad_all(function.body)), offsets(function.types.size(), -1) {
  SkeletonWriter writer(function, *this);
  writer.add(function.body, can_pad);
  structure = KeyHash()(writer.structure);
  hash = structure + KeyHash()(numbers);
}

SizeFields size_fields(const Instruction& instruction) {
  return size_fields_in<const int64_t>(instruction.attributes.get());
}

}  // namespace systole::hlo

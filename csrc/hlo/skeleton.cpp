#include "hlo/skeleton.h"

#include <algorithm>

#include "base/cache_key.h"
#include "hlo/attributes.h"

namespace systole::hlo {
namespace {

// Returns the fields that hold sizes, offsets or a constant, and appends the rest to `structure`.
class FieldSplitter {
 public:
  FieldSplitter(const Attributes& attributes, Dims& structure)
      : attributes_(attributes), structure_(structure) {}

  SizeFields split() { return std::visit(*this, attributes_); }

  SizeFields operator()(const attr::Constant& a) {
    if (a.dtype != pred) return {{&a.bits, 1}};
    structure_.push_back(a.bits);
    return {};
  }
  SizeFields operator()(const attr::Convolution& a) {
    add_steps(a.window);
    add({a.groups.features, a.groups.batch, a.precision.matters ? 1 : 0,
         a.precision.chosen ? static_cast<int64_t>(*a.precision.chosen) : -1});
    return {a.window.low, a.window.high};
  }
  SizeFields operator()(const attr::DynamicSlice& a) { return {a.sizes}; }
  SizeFields operator()(const attr::Gather& a) {
    // The other dimension numbers follow from these and from the ranks.
    add(a.indexing.addressing.indexed);
    add(a.indexing.addressing.batch);
    add(a.indexing.addressing.index_batch);
    return {a.slice_sizes};
  }
  SizeFields operator()(const attr::Pad& a) {
    add(a.interior);
    return {a.low, a.high};
  }
  SizeFields operator()(const attr::ReduceWindow& a) {
    add_steps(a.window);
    return {a.window.sizes, a.window.low, a.window.high};
  }
  SizeFields operator()(const attr::Slice& a) {
    add(a.steps);
    return {a.starts, a.limits};
  }
  SizeFields operator()(const attr::TopK& a) { return {{&a.k, 1}}; }

  // All other attributes are structure throughout, so nothing in them is ever taken to vary.
  template <class Other>
  SizeFields operator()(const Other& /*other*/) {
    std::string text;
    print_attributes(attributes_, text);
    structure_.push_back(static_cast<int64_t>(std::hash<std::string>()(text)));
    return {};
  }

 private:
  void add(const Dims& field) {
    structure_.push_back(std::ssize(field));
    structure_.insert(structure_.end(), field.begin(), field.end());
  }

  void add_steps(const Window& window) {
    add(window.strides);
    add(window.dilations);
    add(window.input_dilations);
  }

  const Attributes& attributes_;
  Dims& structure_;
};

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
    if (instruction.attributes) {
      for (std::span<const int64_t> field :
           FieldSplitter(*instruction.attributes, structure).split())
        skeleton_.numbers.insert(skeleton_.numbers.end(), field.begin(), field.end());
    }
    for (const Block& region : instruction.regions) add(region);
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
  Dims structure;
  return instruction.attributes ? FieldSplitter(*instruction.attributes, structure).split()
                                : SizeFields{};
}

}  // namespace systole::hlo

#include "hlo/outline.h"

#include <algorithm>
#include <unordered_map>

#include "base/hash.h"
#include "hlo/cpu_forms.h"

namespace systole::hlo {
namespace {

// All that can be padded, apart from the elementwise ops. padding/padder.cpp has their rules.
const auto& kPaddable =
    *new std::unordered_map<std::string_view, Dims>{{"broadcast_in_dim", {}},
                                                    {"chlo.top_k", {0}},
                                                    {"concatenate", {}},
                                                    {"constant", {0}},
                                                    {"convolution", {6, 7}},
                                                    {"dot_general", {}},
                                                    {kDotOfTransposed, {}},
                                                    {"dynamic_slice", {0}},
                                                    {"dynamic_update_slice", {}},
                                                    {"gather", {6}},
                                                    {"iota", {}},
                                                    {"pad", {0, 1}},
                                                    {"reduce", {}},
                                                    {kStagedReduce, {}},
                                                    {"reduce_window", {0, 4, 5}},
                                                    {"reshape", {}},
                                                    {"reverse", {}},
                                                    {"scatter", {}},
                                                    {"slice", {0, 1}},
                                                    {"sort", {}},
                                                    {"transpose", {}},
                                                    {"while", {}},
                                                    {"bitcast_convert", {}},
                                                    {kOneLoop, {}}};

bool can_pad_all(const Block& block) {
  return std::ranges::all_of(block.instructions, [](const Instruction& instruction) {
    return (is_elementwise(instruction.name) || kPaddable.contains(instruction.name)) &&
           std::ranges::all_of(instruction.regions, can_pad_all);
  });
}

class Outliner {
 public:
  Outliner(const Function& function, Outline& outline)
      : function_(function), outline_(outline), order_(function.types.size(), -1) {}

  void add(const Block& block, bool with_instructions = true) {
    for (Id id : block.parameters) define(id);
    for (size_t i = 0; with_instructions && i < block.instructions.size(); ++i)
      add(block.instructions[i]);
    words.push_back(-1);
    for (Id id : block.results) {
      if (order_[id] < 0) define(id);
      words.push_back(order_[id]);
    }
  }

  Dims words;

 private:
  void define(Id id) {
    const Type& type = function_.types[id];
    order_[id] = defined_++;
    words.push_back(static_cast<int64_t>(type.dtype) + 256 * std::ssize(type.dims));
    outline_.places[id] = static_cast<int32_t>(outline_.numbers.size());
    outline_.numbers.insert(outline_.numbers.end(), type.dims.begin(), type.dims.end());
  }

  void add(const Instruction& instruction) {
    const std::hash<std::string_view> hash;
    words.push_back(
        static_cast<int64_t>(hash(instruction.name) + hash(instruction.attributes.text)));
    for (Id id : instruction.operands) words.push_back(order_[id]);
    for (Id id : instruction.results) define(id);
    const Dims& sizes = size_lists(instruction.name);
    for (int64_t i = 0; const Dims& list : instruction.attributes.lists) {
      words.push_back(std::ssize(list));
      Dims& home = contains(sizes, i++) ? outline_.numbers : words;
      home.insert(home.end(), list.begin(), list.end());
    }
    for (const Block& region : instruction.regions) add(region);
  }

  const Function& function_;
  Outline& outline_;
  // Ids also count the values that were pruned.
  Dims order_;
  int64_t defined_ = 0;
};

}  // namespace

Outline::Outline(const Function& function)
    : can_pad(can_pad_all(function.body)), places(function.types.size(), -1) {
  Outliner outliner(function, *this);
  outliner.add(function.body, can_pad);
  structure = WordsHash()(outliner.words);
  hash = structure + WordsHash()(numbers);
}

const Dims& size_lists(std::string_view name) {
  static const auto& none = *new Dims;
  const auto found = kPaddable.find(name);
  return found != kPaddable.end() ? found->second : none;
}

}  // namespace systole::hlo

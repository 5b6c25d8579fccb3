#include "hlo/recomputation.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "base/cache_key.h"
#include "hlo/attributes.h"
#include "hlo/inlining.h"
#include "hlo/products.h"

namespace systole::hlo {
namespace {

// Keeping a smaller result costs less than computing it again.
constexpr int64_t kLeastProductBytes = 256 << 10, kLeastFunctionBytes = 4 << 20;
// Smaller operands are scalars, biases and the like.
constexpr int64_t kLeastHiddenBytes = 16 << 10;

// By instruction: the first that computes the same. A wrong guess costs only speed.
Dims find_originals(const Function& function) {
  const std::vector<Instruction>& instructions = function.body.instructions;
  Dims originals;
  Dims numbers = range(std::ssize(function.types));
  std::unordered_map<size_t, int64_t> firsts;
  CacheKey key;
  std::string attributes;
  for (const Instruction& instruction : instructions) {
    attributes.clear();
    if (instruction.attributes) print_attributes(*instruction.attributes, attributes);
    key.clear();
    key.add(instruction.opcode, std::hash<std::string>()(attributes));
    for (Id id : instruction.operands) key.add(numbers[id]);
    for (Id id : instruction.results) key.add(function.types[id]);
    for (const Block& region : instruction.regions)
      for_each_instruction(region, [&](const Instruction& inner) { key.add(inner.opcode); });
    const int64_t first = firsts.try_emplace(KeyHash()(key.view()), originals.size()).first->second;
    originals.push_back(first);
    for (size_t i = 0; i < instruction.results.size(); ++i)
      numbers[instruction.results[i]] = instructions[first].results.at(i);
  }
  return originals;
}

// By instruction: whether it repeats a large product, or a large function from before the last
// product, or leads up to one of those.
std::vector<bool> find_recomputations(const Function& function) {
  const std::vector<Instruction>& instructions = function.body.instructions;
  const Dims originals = find_originals(function);
  Dims products_before{0};
  for (const Instruction& instruction : instructions)
    products_before.push_back(products_before.back() + (is_product(instruction) ? 1 : 0));
  std::vector<bool> found(instructions.size()), is_needed(function.types.size());
  for (int64_t i = std::ssize(instructions); i-- > 0;) {
    const Ids& results = instructions[i].results;
    const int64_t bytes = function.types[results[0]].bytes();
    const bool is_large = is_product(instructions[i])
                              ? bytes >= kLeastProductBytes
                              : traits(instructions[i].opcode).algebra == Algebra::function &&
                                    bytes >= kLeastFunctionBytes &&
                                    products_before[originals[i]] < products_before[i];
    found[i] = originals[i] != i &&
               (is_large || std::ranges::any_of(results, [&](Id id) { return is_needed[id]; }));
    if (!found[i]) continue;
    for (Id id : instructions[i].operands) is_needed[id] = true;
  }
  return found;
}

// What a recomputation after `stretch` waits for: its last product, and those that make a large
// operand small and lead to no other. Put off, a weight's gradient would keep its block alive.
Ids last_products(const Function& function, std::span<const Instruction> stretch) {
  Ids products;
  std::unordered_set<Id> factors;
  for (const Instruction& instruction : stretch | std::views::reverse) {
    const auto is_larger = [&](Id id) {
      return function.types[id].bytes() > function.types[instruction.results[0]].bytes();
    };
    const bool is_factor =
        std::ranges::any_of(instruction.results, [&](Id id) { return factors.contains(id); });
    if (!is_factor && !is_product(instruction)) continue;
    factors.insert(instruction.operands.begin(), instruction.operands.end());
    if (!is_factor && (products.empty() || std::ranges::any_of(instruction.operands, is_larger)))
      products.push_back(instruction.results[0]);
  }
  return products;
}

}  // namespace

Function with_recomputation_kept(const Function& original) {
  // A barrier must not keep a dead product alive.
  Function function = original;
  prune(function);
  const std::vector<bool> is_recomputation = find_recomputations(function);
  Function result = function;
  result.body.instructions.clear();
  std::vector<bool> is_recomputed(function.types.size());
  const std::span<const Instruction> instructions = function.body.instructions;
  // What has been computed for the first time since the last recomputation, up to its last product.
  size_t begin = 0, end = 0;
  Ids awaited;
  std::unordered_map<Id, Id> hidden;
  const auto hide = [&](Id id) {
    if (begin < end) {
      // The forward pass may be long, and nothing in it is worth keeping for a wait.
      if (awaited.empty()) begin = end - 1;
      awaited = last_products(function, instructions.subspan(begin, end - begin));
      hidden.clear();
      end = begin;
    }
    if (const auto found = hidden.find(id); found != hidden.end()) return found->second;
    Instruction barrier{Opcode::optimization_barrier, {id}, {}, nullptr, {}};
    std::ranges::remove_copy(awaited, std::back_inserter(barrier.operands), id);
    for (Id operand : barrier.operands)
      barrier.results.push_back(define(result, function.types[operand]));
    return hidden[id] = result.body.instructions.emplace_back(std::move(barrier)).results[0];
  };
  for (size_t i = 0; i < instructions.size(); ++i) {
    Instruction instruction = instructions[i];
    if (is_recomputation[i]) {
      for (Id& id : instruction.operands) {
        if (!is_recomputed[id] && function.types[id].bytes() >= kLeastHiddenBytes) id = hide(id);
      }
      for (Id id : instruction.results) is_recomputed[id] = true;
    } else if (is_product(instruction)) {
      if (begin == end) begin = i;
      end = i + 1;
    }
    result.body.instructions.push_back(std::move(instruction));
  }
  return result;
}

}  // namespace systole::hlo

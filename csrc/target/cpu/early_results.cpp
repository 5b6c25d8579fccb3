#include "target/cpu/early_results.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "hlo/inlining.h"
#include "hlo/products.h"

namespace systole::target::cpu {
namespace {

using namespace hlo;

// Of the products from one wait to the next. A wait keeps two cores from working side by side.
constexpr int64_t kLeastBytes = 8 << 20;

// By Id: whether a product is made from it.
std::vector<bool> find_factors(const Function& function) {
  std::vector<bool> is_factor(function.types.size());
  for (const Instruction& instruction : function.body.instructions | std::views::reverse) {
    if (!is_product(instruction) &&
        std::ranges::none_of(instruction.results, [&](Id id) { return is_factor[id]; }))
      continue;
    for (Id id : instruction.operands) is_factor[id] = true;
  }
  return is_factor;
}

}  // namespace

Function with_early_results(const Function& function) {
  const std::vector<bool> is_factor = find_factors(function);
  std::vector<bool> is_result(function.types.size());
  for (Id id : function.body.results) is_result[id] = true;
  Function ordered = function;
  std::vector<Instruction>& instructions = ordered.body.instructions;
  instructions.clear();
  Ids waiting;
  int64_t bytes = 0;
  for (const Instruction& instruction : function.body.instructions) {
    instructions.push_back(instruction);
    const Id first = instruction.results[0];
    if (is_result[first] && !is_factor[first]) waiting.push_back(first);
    if (!is_product(instruction) || !is_factor[first]) continue;
    bytes += function.types[first].bytes();
    if (bytes < kLeastBytes || waiting.empty()) continue;
    instructions.back().results = {define(ordered, function.types[first])};
    Instruction barrier{Opcode::optimization_barrier, instructions.back().results, {first}, {}, {}};
    for (Id id : std::exchange(waiting, {})) {
      barrier.operands.push_back(id);
      barrier.results.push_back(define(ordered, function.types[id]));
      std::ranges::replace(ordered.body.results, id, barrier.results.back());
    }
    instructions.push_back(std::move(barrier));
    bytes = 0;
  }
  return ordered;
}

}  // namespace systole::target::cpu

#include "hlo/ir.h"

#include <algorithm>

namespace systole::hlo {
namespace {

// By Hint. It grows only while the library loads, so it needs no lock.
std::vector<std::string_view>& hint_names() {
  static auto& all = *new std::vector<std::string_view>{"none"};
  return all;
}

void prune_block(Block& block, std::vector<bool>& used) {
  const auto unused = [&](const Instruction& instruction) {
    return std::ranges::none_of(instruction.results, [&](Id id) { return used[id]; });
  };
  for (Id id : block.results) used[id] = true;
  for (size_t i = block.instructions.size(); i-- > 0;) {
    Instruction& instruction = block.instructions[i];
    if (unused(instruction)) continue;
    for (Id id : instruction.operands) used[id] = true;
    for (Block& region : instruction.regions) prune_block(region, used);
  }
  std::erase_if(block.instructions, unused);
}

}  // namespace

Hint define_hint(std::string_view name) {
  hint_names().push_back(name);
  return static_cast<Hint>(hint_names().size() - 1);
}

std::string_view name_of(Hint hint) { return hint_names()[static_cast<size_t>(hint)]; }

std::vector<bool> prune(Function& function) {
  std::vector<bool> used(function.types.size());
  prune_block(function.body, used);
  return used;
}

}  // namespace systole::hlo

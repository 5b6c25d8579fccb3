#include "lowering/core/lowering.h"

namespace systole::lowering {
namespace {

std::vector<Lowering>& registry() {
  static auto& lowerings = *new std::vector<Lowering>;
  return lowerings;
}

}  // namespace

int64_t detail::rank_of_first(std::span<const Argument> arguments) {
  return alternative<Tensor>(arguments[0]).rank();
}

Lowerings::Lowerings(std::initializer_list<Lowering> entries) {
  registry().insert(registry().end(), entries);
}

PointwiseLowerings::PointwiseLowerings(std::initializer_list<Lowering> entries) {
  for (const Lowering& entry : entries) registry().emplace_back(entry).pointwise = true;
}

const std::vector<Lowering>& all_lowerings() { return registry(); }

}  // namespace systole::lowering

#include "dynamic/ties.h"

#include <algorithm>
#include <map>

#include "hlo/attributes.h"

namespace systole::dynamic {

using namespace hlo;

Ties::Ties(const Tape& tape) : tape_(tape) {
  for (const Node& node : tape.nodes()) {
    const Dims& numbers = node.fragment->skeleton->numbers;
    firsts_.push_back(std::ssize(numbers_));
    numbers_.insert(numbers_.end(), numbers.begin(), numbers.end());
  }
  parents_ = range(std::ssize(numbers_));
  tie_nodes();
  for (int64_t node = 0; node < std::ssize(tape.nodes()); ++node) {
    const Fragment& fragment = *tape.nodes()[node].fragment;
    if (!fragment.skeleton->can_pad) continue;
    for_each_instruction(fragment.function.body, [&](const Instruction& instruction) {
      tie_instruction(node, instruction);
    });
  }
  tie_factors();
  for (Product& product : products) {
    product.whole = root(product.whole);
    for (Set& factor : product.factors) factor = root(factor);
  }
  for (auto& [from, to] : consequences) std::tie(from, to) = std::pair(root(from), root(to));
}

Dims Ties::dimension_offsets(int64_t node) const {
  const Fragment& fragment = *tape_.nodes()[node].fragment;
  Dims offsets;
  for (size_t id = 0; int64_t first : fragment.skeleton->offsets) {
    const int64_t rank = std::ssize(fragment.function.types[id++].dims);
    for (int64_t dim = 0; first >= 0 && dim < rank; ++dim) offsets.push_back(first + dim);
  }
  return offsets;
}

Ties::Positions Ties::positions_of(int64_t node, Id id) const {
  const Fragment& fragment = *tape_.nodes()[node].fragment;
  const int64_t first = firsts_[node] + fragment.skeleton->offsets[id];
  return range(first, first + std::ssize(fragment.function.types[id].dims));
}

Ties::Set Ties::root(int64_t position) {
  while (parents_[position] != position)
    position = parents_[position] = parents_[parents_[position]];
  return position;
}

void Ties::tie(int64_t a, int64_t b) {
  if (numbers_[a] != numbers_[b]) return;
  const Set one = root(a), other = root(b);
  parents_[std::max(one, other)] = std::min(one, other);
}

void Ties::tie(const Positions& a, const Positions& b) {
  for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) tie(a[i], b[i]);
}

// Each operand to the result or the input that it is.
void Ties::tie_nodes() {
  const std::vector<Place> inputs = input_places(tape_);
  std::vector<Place> results;
  for (int64_t i = 0; i < std::ssize(tape_.nodes()); ++i) {
    const Node& node = tape_.nodes()[i];
    for (size_t k = 0; Slot slot : tape_.operands(node)) {
      int64_t source = position_of(slot < 0 ? inputs[~slot] : results[slot]);
      for (int64_t position : positions_of(i, node.fragment->function.body.parameters[k++]))
        tie(position, source++);
    }
    for (size_t k = 0; k < node.fragment->results.size(); ++k)
      results.push_back(result_place(tape_, i, k));
  }
}

void Ties::tie_instruction(int64_t node, const Instruction& instruction) {
  if (instruction.operands.empty()) return;
  const auto operand = [&](size_t i) { return positions_of(node, instruction.operands[i]); };
  const Positions x = operand(0), result = positions_of(node, instruction.results[0]);
  const auto tie_indexed = [&](const Addressing& addressing, const Positions& taken) {
    const Positions indices = operand(1);
    tie(pick(x, addressing.batch), pick(indices, addressing.index_batch));
    tie(taken, join(drop(indices, {std::ssize(indices) - 1}),
                    drop(x, join(addressing.indexed, addressing.batch))));
  };
  switch (instruction.opcode) {
    case Opcode::broadcast_in_dim:
      return tie(x, pick(result, attributes_of<attr::Broadcast>(instruction).mapping));
    case Opcode::transpose:
      return tie(result, pick(x, attributes_of<attr::Transpose>(instruction).permutation));
    case Opcode::reshape:
      return tie_reshaped(x, result);
    case Opcode::bitcast_convert:
      return tie(x, result);
    case Opcode::reduce:
      for (size_t i = 0; Id id : instruction.results) {
        tie(x, operand(i++));
        tie(positions_of(node, id), drop(x, attributes_of<attr::Reduce>(instruction).dims));
      }
      return;
    case Opcode::dot_general: {
      const auto& [left, right, left_batch, right_batch] =
          attributes_of<attr::Dot>(instruction).contraction;
      const Positions y = operand(1);
      tie(pick(x, join(left, left_batch)), pick(y, join(right, right_batch)));
      return tie(result, join(join(pick(x, left_batch), drop(x, join(left, left_batch))),
                              drop(y, join(right, right_batch))));
    }
    case Opcode::convolution: {
      const Positions kernel = operand(1);
      tie(x.back(), kernel.end()[-2]);
      tie(result.back(), kernel.back());
      return tie_resized({x.begin(), x.end() - 1}, result, false);
    }
    case Opcode::gather:
      return tie_indexed(attributes_of<attr::Gather>(instruction).indexing.addressing, result);
    case Opcode::scatter:
      tie(x, result);
      return tie_indexed(attributes_of<attr::Scatter>(instruction).indexing.addressing, operand(2));
    default:
      break;
  }
  const PaddingRule rule = traits(instruction.opcode).padding;
  const bool is_data = rule == PaddingRule::as_data,
             is_joined = rule == PaddingRule::concatenate || rule == PaddingRule::collective;
  if (is_data && (instruction.results.size() > 1 || !instruction.regions.empty()))
    return tie_alike(node, instruction);
  for (Id out : instruction.results) {
    for (size_t i = 0; i < instruction.operands.size(); ++i)
      tie_resized(operand(i), positions_of(node, out), is_joined);
  }
}

// For a loop, a branch or a barrier, which hand values on: ties all of one type, which is enough.
void Ties::tie_alike(int64_t node, const Instruction& instruction) {
  const std::vector<Type>& types = tape_.nodes()[node].fragment->function.types;
  std::map<std::pair<DType, Dims>, Id> firsts;
  const auto tie_all = [&](const Ids& ids) {
    for (Id id : ids) {
      const Id first = firsts.try_emplace({types[id].dtype, types[id].dims}, id).first->second;
      tie(positions_of(node, first), positions_of(node, id));
    }
  };
  tie_all(instruction.operands);
  tie_all(instruction.results);
  for (const Block& region : instruction.regions) {
    tie_all(region.parameters);
    tie_all(region.results);
  }
}

// For an instruction that leaves each dimension in its place, at the same size or another.
void Ties::tie_resized(const Positions& from, const Positions& to, bool is_joined) {
  for (size_t dim = 0; dim < from.size(); ++dim) {
    const int64_t change = numbers_[to[dim]] - numbers_[from[dim]];
    if (change == 0) {
      tie(from[dim], to[dim]);
    } else if (is_joined || std::abs(change) == 1) {
      consequences.emplace_back(from[dim], to[dim]);
    }
  }
}

void Ties::tie_reshaped(Positions from, Positions to) {
  for (Positions* shape : {&from, &to}) {
    if (contains(pick(numbers_, *shape), 0)) return;
    std::erase_if(*shape, [&](int64_t position) { return numbers_[position] == 1; });
  }
  // Each round takes the fewest dimensions from both that hold equally many elements.
  for (size_t i = 0, j = 0; i < from.size();) {
    Positions before{from[i++]}, after{to[j++]};
    for (int64_t a = numbers_[before[0]], b = numbers_[after[0]]; a != b;) {
      if (a < b) {
        a *= numbers_[before.emplace_back(from[i++])];
      } else {
        b *= numbers_[after.emplace_back(to[j++])];
      }
    }
    if (before.size() > after.size()) std::swap(before, after);
    if (after.size() == 1) {
      tie(before, after);
    } else if (before.size() == 1) {
      products.push_back({before[0], after});
    }
  }
}

// A dimension that is split as it was made has the same factors again.
void Ties::tie_factors() {
  std::map<std::pair<Set, Dims>, const Positions*> known;
  for (const Product& product : products) {
    const std::pair key(root(product.whole), pick(numbers_, product.factors));
    tie(*known.try_emplace(key, &product.factors).first->second, product.factors);
  }
}

}  // namespace systole::dynamic

#include "hlo/fusion_limits.h"

#include <algorithm>
#include <ranges>

#include "base/cache_key.h"
#include "hlo/inlining.h"

namespace systole::hlo {
namespace {

// A formula of at least this depth may be copied at most so many times.
constexpr int64_t kLeastDepth = 5;
constexpr size_t kMostCopies = 4;
// Deeper than the formula of any one op, such as a random number's.
constexpr int64_t kMostDepth = 192;
// A formula may keep fewer than so many large arrays alive beyond their last use.
constexpr int64_t kLargeBytes = 2 << 20, kLeastOverdue = 3;
// XLA copies the parts of a longer concatenation one by one.
constexpr size_t kMostFusedParts = 8;

// Whether XLA may compute it anew, element by element, inside a user.
bool is_fusible(const Instruction& instruction) {
  switch (instruction.opcode) {
    case Opcode::optimization_barrier:
      return false;
    case Opcode::concatenate:
      return instruction.operands.size() <= kMostFusedParts;
    case Opcode::bitcast_convert:
    case Opcode::constant:
    case Opcode::dynamic_slice:
    case Opcode::dynamic_update_slice:
    case Opcode::gather:
    case Opcode::pad:
    case Opcode::reduce:
    case Opcode::reverse:
    case Opcode::slice:
      return true;
    default:
      const OpTraits& of_op = traits(instruction.opcode);
      return of_op.order == OrderRule::elementwise || !of_op.takes_work();
  }
}

// XLA keeps such a result in memory sooner than compute it twice.
bool is_expensive(const Instruction& instruction) {
  const Algebra algebra = traits(instruction.opcode).algebra;
  return algebra == Algebra::function || algebra == Algebra::quotient ||
         instruction.opcode == Opcode::reduce || instruction.opcode == Opcode::gather;
}

// Whether it reads its operands at other indices than it writes.
bool moves_elements(const Instruction& instruction) {
  const OpTraits& of_op = traits(instruction.opcode);
  return instruction.opcode == Opcode::transpose ||
         (of_op.takes_work() && of_op.order != OrderRule::elementwise);
}

template <class T>
void unite(std::vector<T>& set, const T& element) {
  if (std::ranges::find(set, element) == set.end()) set.push_back(element);
}

class Limiter {
 public:
  explicit Limiter(Function& function)
      : function_(function),
        depths_(function.types.size()),
        last_uses_(function.types.size(), -1),
        is_kept_(function.types.size()),
        sources_(function.types.size()),
        copies_(function.types.size()) {}

  void limit(Block& block) {
    find_last_uses(block);
    follow_forward(block);
    follow_backward(block);
    std::vector<Instruction> limited;
    for (Instruction& instruction : block.instructions) {
      limited.push_back(std::move(instruction));
      for (size_t i = 0, at = limited.size() - 1; i < limited[at].results.size(); ++i) {
        const Id kept = limited[at].results[i];
        if (!is_kept_[kept]) continue;
        const Id computed = limited[at].results[i] = define(function_, function_.types[kept]);
        limited.push_back({Opcode::optimization_barrier, {computed}, {kept}, nullptr, {}});
      }
    }
    block.instructions = std::move(limited);
  }

 private:
  bool is_large(Id id) const { return function_.types[id].bytes() >= kLargeBytes; }

  void find_last_uses(const Block& block) {
    for (int64_t i = 0; i < std::ssize(block.instructions); ++i) {
      for (Id id : block.instructions[i].operands) last_uses_[id] = i;
    }
    for (Id id : block.results) last_uses_[id] = INT64_MAX;
    // A view lives in its operand.
    for (const Instruction& instruction : block.instructions | std::views::reverse) {
      if (!is_fusible(instruction) || traits(instruction.opcode).takes_work()) continue;
      for (Id id : instruction.operands)
        last_uses_[id] = std::max(last_uses_[id], last_uses_[instruction.results[0]]);
    }
  }

  // Keeps the formulas that grow too deep, or that hold on to too much.
  void follow_forward(const Block& block) {
    for (int64_t i = 0; i < std::ssize(block.instructions); ++i) {
      const Instruction& instruction = block.instructions[i];
      int64_t depth = 0;
      Ids sources;
      for (Id id : instruction.operands) {
        depth = std::max(depth, depths_[id]);
        for (Id source : sources_[id]) unite(sources, source);
      }
      depth += traits(instruction.opcode).takes_work() && !instruction.operands.empty() ? 1 : 0;
      const bool is_too_much = depth > kMostDepth || std::ranges::count_if(sources, [&](Id source) {
                                                       return last_uses_[source] <= i;
                                                     }) >= kLeastOverdue;
      for (Id id : instruction.results) {
        is_kept_[id] = is_too_much && is_fusible(instruction) && last_uses_[id] > i &&
                       traits(instruction.opcode).takes_work();
        if (is_fusible(instruction) && !is_kept_[id]) {
          depths_[id] = depth;
          sources_[id] = sources;
        } else if (is_large(id)) {
          sources_[id] = {id};
        }
      }
    }
  }

  // Keeps the formulas that would be copied too often.
  void follow_backward(const Block& block) {
    for (Id id : block.results) copies_[id] = {id};
    for (const Instruction& instruction : block.instructions | std::views::reverse) {
      const Id id = instruction.results[0];
      Dims copies = std::move(copies_[id]);
      const bool is_root = !is_fusible(instruction) || is_kept_[id] ||
                           (is_expensive(instruction) && copies.size() > 1);
      if (!is_root && copies.size() > kMostCopies && depths_[id] >= kLeastDepth &&
          traits(instruction.opcode).takes_work())
        is_kept_[id] = true;
      if (is_root || is_kept_[id] || instruction.results.size() > 1) copies = {id};
      for (int64_t place = 0; Id operand : instruction.operands) {
        ++place;
        for (int64_t copy : copies) {
          if (copies_[operand].size() > kMostCopies) break;
          const auto moved =
              static_cast<int64_t>(KeyHash()(std::array<int64_t, 3>{copy, id, place}));
          unite(copies_[operand], !is_fusible(instruction)      ? int64_t{operand}
                                  : moves_elements(instruction) ? moved
                                                                : copy);
        }
      }
    }
  }

  Function& function_;
  // These are all by Id. The depth is that of the formula that XLA could fuse into a user.
  Dims depths_, last_uses_;
  std::vector<bool> is_kept_;
  // The large arrays in scratch memory that the formula reads.
  std::vector<Ids> sources_;
  // One number for each loop, and each index in it, at which the value would be computed.
  std::vector<Dims> copies_;
};

}  // namespace

Function with_fusion_limits(const Function& function) {
  Function limited = function;
  prune(limited);
  Limiter(limited).limit(limited.body);
  return limited;
}

}  // namespace systole::hlo

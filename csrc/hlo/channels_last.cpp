#include "hlo/channels_last.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "hlo/attributes.h"
#include "hlo/inlining.h"

namespace systole::hlo {
namespace {

constexpr int64_t kLeastFollowed = 16 << 10;

// An order lists an array's dimensions as they are stored, outermost first.

// The order in which the same elements have the shape `after`, if there is one.
std::optional<Dims> order_after_reshape(const Dims& before, Dims order, const Dims& after) {
  if (product(before) <= 1) return std::nullopt;
  std::erase_if(order, [&](int64_t dim) { return before[dim] == 1; });
  // The runs of new dimensions, by the place of the old ones that they are made of.
  std::map<int64_t, Dims> runs;
  int64_t run = -1, place = -1, taken = 1, given = 1;
  for (int64_t next = 0, dim = 0; dim < std::ssize(after); ++dim) {
    bool starts = taken == given;
    for (given *= after[dim]; taken < given; taken *= before[next++]) {
      if (before[next] == 1) continue;
      const int64_t found = std::ranges::find(order, next) - order.begin();
      if (std::exchange(starts, false)) {
        run = found;
      } else if (found != place + 1) {
        return std::nullopt;
      }
      place = found;
    }
    runs[run].push_back(dim);
  }
  Dims result;
  for (const auto& [first, dims] : runs) result = join(std::move(result), dims);
  return result;
}

Dims adapt_reduce(Instruction& instruction, const Dims& order) {
  const Dims& reduced = attributes_of<attr::Reduce>(instruction).dims;
  const Dims kept = drop(range(std::ssize(order)), reduced);
  Dims stored = pick(inverse_permutation(order), reduced);
  std::ranges::sort(stored);
  Dims result = drop(order, stored);
  for (int64_t& dim : result) dim = std::ranges::find(kept, dim) - kept.begin();
  instruction.attributes = share(attr::Reduce{std::move(stored)});
  return result;
}

// Changes the instruction's attributes to suit operands in `order`, and returns its results' order.
std::optional<Dims> adapt(Instruction& instruction, const Dims& before, const Dims& order,
                          const Dims& after) {
  switch (traits(instruction.opcode).order) {
    case OrderRule::elementwise:
      return order;
    case OrderRule::reshape:
      return order_after_reshape(before, order, after);
    case OrderRule::slice: {
      const auto& slice = attributes_of<attr::Slice>(instruction);
      instruction.attributes = share(attr::Slice{
          pick(slice.starts, order), pick(slice.limits, order), pick(slice.steps, order)});
      return order;
    }
    case OrderRule::pad: {
      const auto& pad = attributes_of<attr::Pad>(instruction);
      instruction.attributes =
          share(attr::Pad{pick(pad.low, order), pick(pad.high, order), pick(pad.interior, order)});
      return order;
    }
    case OrderRule::broadcast: {
      const bool keeps_dimensions =
          before.size() == after.size() &&
          std::ranges::is_sorted(attributes_of<attr::Broadcast>(instruction).mapping);
      return keeps_dimensions ? std::optional(order) : std::nullopt;
    }
    case OrderRule::concatenate: {
      const int64_t dim = attributes_of<attr::Concatenate>(instruction).dim;
      instruction.attributes = share(attr::Concatenate{inverse_permutation(order)[dim]});
      return order;
    }
    case OrderRule::reduce:
      return adapt_reduce(instruction, order);
    // A convolution starts an order, and a transpose only changes the one that is noted.
    case OrderRule::convolution:
    case OrderRule::transpose:
    case OrderRule::none:
      break;
  }
  return std::nullopt;
}

class Follower {
 public:
  // An order ends at the edge of a loop or a branch, whose regions start their own.
  static void rewrite(Function& function, Block& block, bool follows_transposes) {
    Follower follower(function, block, follows_transposes);
    for (Instruction& instruction : std::exchange(block.instructions, {}))
      follower.add(std::move(instruction));
  }

 private:
  // The value `id` has the same elements as another, with its dimensions in `order`.
  struct Stored {
    Id id;
    Dims order;
    bool is_from_convolution;
  };

  Follower(Function& function, Block& block, bool follows_transposes)
      : function_(function), block_(block), follows_transposes_(follows_transposes) {}

  void add(Instruction instruction) {
    if (is_control_flow(instruction.opcode)) {
      for (Block& region : instruction.regions) rewrite(function_, region, follows_transposes_);
    }
    location_ = instruction.location;
    const Id result = instruction.results[0];
    if (traits(instruction.opcode).order == OrderRule::convolution) {
      stored_[result] = {result, range(rank(result)), true};
    } else if (const std::optional<Id> leader = leader_of(instruction)) {
      if (follow(instruction, *leader)) return;
    } else if (instruction.opcode == Opcode::transpose && follows_transposes_ && is_large(result)) {
      const Dims& permutation = attributes_of<attr::Transpose>(instruction).permutation;
      if (permutation.back() != rank(result) - 1)
        stored_[result] = {instruction.operands[0], inverse_permutation(permutation), false};
    }
    const bool is_elementwise = traits(instruction.opcode).order == OrderRule::elementwise;
    if (instruction.opcode == Opcode::iota || instruction.opcode == Opcode::broadcast_in_dim ||
        (is_elementwise &&
         std::ranges::all_of(instruction.operands, [&](Id id) { return has_any_order(id); })))
      in_any_order_.insert(result);
    block_.instructions.push_back(std::move(instruction));
  }

  bool is_large(Id id) const { return function_.types[id].numel() >= kLeastFollowed; }
  bool has_any_order(Id id) const { return !is_large(id) || in_any_order_.contains(id); }

  // The operand whose order the instruction should take: one from a convolution, or else the order
  // that most of them have.
  std::optional<Id> leader_of(const Instruction& instruction) const {
    std::optional<Id> leader;
    for (Id id : instruction.operands) {
      const auto found = stored_.find(id);
      if (found == stored_.end()) continue;
      if (found->second.is_from_convolution) return id;
      if (!leader) leader = id;
    }
    if (!leader) return leader;
    const Dims& order = stored_.at(*leader).order;
    // Steps along adjacent elements do not vectorise. A pooling steps along the others first, and
    // to follow it that far would be to transpose each element of its window apart.
    if (instruction.opcode == Opcode::slice &&
        product(attributes_of<attr::Slice>(instruction).steps) > 1)
      return std::nullopt;
    int votes = 0;
    for (Id id : instruction.operands) {
      const auto found = stored_.find(id);
      votes += found != stored_.end() && found->second.order == order ? 1
               : has_any_order(id)                                    ? 0
                                                                      : -1;
    }
    return votes > 0 ? leader : std::nullopt;
  }

  int64_t rank(Id id) const { return std::ssize(function_.types[id].dims); }

  bool follow(const Instruction& original, Id leader) {
    const Stored& source = stored_.at(leader);
    if (traits(original.opcode).order == OrderRule::transpose) {
      const Dims places = inverse_permutation(attributes_of<attr::Transpose>(original).permutation);
      store(original.results[0],
            {source.id, pick(places, source.order), source.is_from_convolution});
      return true;
    }
    if (rank(leader) < 2 || original.results.empty()) return false;
    Instruction moved = original;
    const std::optional<Dims> order = adapt(moved, function_.types[leader].dims, source.order,
                                            function_.types[original.results[0]].dims);
    if (!order) return false;
    for (Id& id : moved.operands) id = rank(id) > 0 ? in_order(id, source.order) : id;
    for (Id& id : moved.results) id = define_in_order(id, *order);
    const Ids results = block_.instructions.emplace_back(std::move(moved)).results;
    for (size_t i = 0; i < results.size(); ++i)
      store(original.results[i], {results[i], *order, source.is_from_convolution});
    return true;
  }

  Id define_in_order(Id id, const Dims& order) {
    const Type& type = function_.types[id];
    return define(function_, {type.dtype, pick(type.dims, order)});
  }

  void transpose(Id from, const Dims& permutation, Id to) {
    block_.instructions.push_back({Opcode::transpose,
                                   {from},
                                   {to},
                                   share(attr::Transpose{permutation}),
                                   {},
                                   Hint::none,
                                   location_});
  }

  // The value keeps its name, for the ops that need it in PyTorch's order.
  void store(Id id, Stored stored) {
    transpose(stored.id, inverse_permutation(stored.order), id);
    stored_[id] = std::move(stored);
  }

  Id in_order(Id id, const Dims& order) {
    if (const auto found = stored_.find(id); found != stored_.end() && found->second.order == order)
      return found->second.id;
    const Id result = define_in_order(id, order);
    transpose(id, order, result);
    return result;
  }

  Function& function_;
  Block& block_;
  bool follows_transposes_;
  // Of the instruction that is being added.
  Location location_;
  std::map<Id, Stored> stored_;
  // Broadcasts, and formulas of them.
  std::set<Id> in_any_order_;
};

}  // namespace

Function with_channels_last(const Function& original) {
  Function function = original;
  Follower::rewrite(function, function.body, false);
  return function;
}

Function with_late_transposes(const Function& original) {
  Function function = original;
  Follower::rewrite(function, function.body, true);
  return function;
}

}  // namespace systole::hlo

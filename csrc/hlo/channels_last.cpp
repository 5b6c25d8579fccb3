#include "hlo/channels_last.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "hlo/attributes.h"
#include "hlo/inlining.h"

namespace systole::hlo {
namespace {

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
  explicit Follower(Function& function) : function_(function) {}

  void add(Instruction instruction) {
    const auto leader =
        std::ranges::find_if(instruction.operands, [&](Id id) { return stored_.contains(id); });
    if (traits(instruction.opcode).order == OrderRule::convolution) {
      const Id result = instruction.results[0];
      stored_[result] = {result, range(rank(result))};
    } else if (leader != instruction.operands.end() && follow(instruction, *leader)) {
      return;
    }
    function_.body.instructions.push_back(std::move(instruction));
  }

 private:
  // The value `id` has the same elements as another, with its dimensions in `order`.
  struct Stored {
    Id id;
    Dims order;
  };

  int64_t rank(Id id) const { return std::ssize(function_.types[id].dims); }

  bool follow(const Instruction& original, Id leader) {
    const Stored& source = stored_.at(leader);
    if (traits(original.opcode).order == OrderRule::transpose) {
      const Dims places = inverse_permutation(attributes_of<attr::Transpose>(original).permutation);
      store(original.results[0], {source.id, pick(places, source.order)});
      return true;
    }
    if (rank(leader) < 2 || original.results.empty()) return false;
    Instruction moved = original;
    const std::optional<Dims> order = adapt(moved, function_.types[leader].dims, source.order,
                                            function_.types[original.results[0]].dims);
    if (!order) return false;
    for (Id& id : moved.operands) id = rank(id) > 0 ? in_order(id, source.order) : id;
    for (Id& id : moved.results) id = define_in_order(id, *order);
    const Ids results = function_.body.instructions.emplace_back(std::move(moved)).results;
    for (size_t i = 0; i < results.size(); ++i) store(original.results[i], {results[i], *order});
    return true;
  }

  Id define_in_order(Id id, const Dims& order) {
    const Type& type = function_.types[id];
    return define(function_, {type.dtype, pick(type.dims, order)});
  }

  void transpose(Id from, const Dims& permutation, Id to) {
    function_.body.instructions.push_back(
        {Opcode::transpose, {from}, {to}, share(attr::Transpose{permutation})});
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
  std::map<Id, Stored> stored_;
};

}  // namespace

Function with_channels_last(const Function& original) {
  Function function{original.types, {original.body.parameters, {}, original.body.results}};
  Follower follower(function);
  for (const Instruction& instruction : original.body.instructions) follower.add(instruction);
  return function;
}

}  // namespace systole::hlo

#include "hlo/layout.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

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

// Changes the instruction's attributes to suit operands in `order`, and returns its results' order.
std::optional<Dims> adapt(Instruction& instruction, const Dims& before, const Dims& order,
                          const Dims& after) {
  const std::string_view name = instruction.name;
  std::vector<Dims>& lists = instruction.attributes.lists;
  if (is_elementwise(name)) return order;
  if (name == "reshape") return order_after_reshape(before, order, after);
  if (name == "slice" || name == "pad") {
    for (Dims& list : lists) list = pick(list, order);
    return order;
  }
  if (name == "broadcast_in_dim" && before.size() == after.size() &&
      std::ranges::is_sorted(lists[0])) {
    return order;
  }
  if (name != "concatenate" && name != "reduce") return std::nullopt;
  const Dims kept = drop(range(std::ssize(before)), lists[0]);
  lists[0] = pick(inverse_permutation(order), lists[0]);
  std::ranges::sort(lists[0]);
  if (name == "concatenate") return order;
  Dims result = drop(order, lists[0]);
  for (int64_t& dim : result) dim = std::ranges::find(kept, dim) - kept.begin();
  return result;
}

class Follower {
 public:
  explicit Follower(Function& function) : function_(function) {}

  void add(Instruction instruction) {
    const auto leader =
        std::ranges::find_if(instruction.operands, [&](Id id) { return stored_.contains(id); });
    if (instruction.name == "convolution") {
      const Id result = instruction.results[0];
      stored_[result] = {result, range(rank(result))};
    } else if (leader != instruction.operands.end() && follow(instruction, *leader)) {
      return;
    }
    function_.body.instructions.push_back(std::move(instruction));
  }

 private:
  struct Stored {
    Id id;
    Dims order;
  };

  int64_t rank(Id id) const { return std::ssize(function_.types[id].dims); }

  bool follow(const Instruction& original, Id leader) {
    const Stored& source = stored_.at(leader);
    if (original.name == "transpose") {
      const Dims places = inverse_permutation(original.attributes.lists[0]);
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
        {"transpose", {from}, {to}, {"permutation = @0", {permutation}}});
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

void follow_convolutions(Function& function) {
  Follower follower(function);
  for (Instruction& instruction : std::exchange(function.body.instructions, {}))
    follower.add(std::move(instruction));
}

}  // namespace systole::hlo

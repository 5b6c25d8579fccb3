#include "hlo/collectives.h"

#include "hlo/elementwise.h"
#include "hlo/movement.h"
#include "hlo/rebuilder.h"

namespace systole::hlo {
namespace {

template <class Groups, class AnyAttributes>
Groups* groups_in(AnyAttributes* attributes) {
  if (auto* a = std::get_if<attr::AllGather>(attributes)) return &a->groups;
  if (auto* a = std::get_if<attr::AllReduce>(attributes)) return &a->groups;
  if (auto* a = std::get_if<attr::AllToAll>(attributes)) return &a->groups;
  if (auto* a = std::get_if<attr::ReduceScatter>(attributes)) return &a->groups;
  return nullptr;
}

Value reducing(Opcode opcode, const Value& x, const Dims& dims, Attributes&& attributes,
               const Combiner& combine) {
  const Type element{x.dtype(), {}};
  std::vector<Block> regions;
  regions.push_back(Builder::current().region(
      {element, element}, [&](const Values& pair) { return Values{combine(pair[0], pair[1])}; }));
  return emit(opcode, {x}, {x.dtype(), dims}, std::move(attributes), std::move(regions));
}

class PeerRemover final : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 private:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    const ReplicaGroups* groups = groups_of(instruction);
    if (groups == nullptr) return copy(instruction, operands);
    const Value& x = operands[0];
    const Dims dims = type_of(instruction.results[0]).dims;
    if (instruction.opcode == Opcode::all_gather)
      return {reshape(broadcast_to(x, join({groups->size}, x.dims())), dims)};
    const Value part = narrow(x, 0, 0, dims[0]);
    const bool sums = !instruction.regions.empty() &&
                      instruction.regions[0].instructions.back().opcode == Opcode::add;
    return {sums ? part * groups->size : part};
  }
};

}  // namespace

Value all_reduce(const Value& x, const ReplicaGroups& groups, const Combiner& combine) {
  return reducing(Opcode::all_reduce, x, x.dims(), attr::AllReduce{groups}, combine);
}

Value reduce_scatter(const Value& x, const ReplicaGroups& groups, const Combiner& combine) {
  return reducing(Opcode::reduce_scatter, x, with(x.dims(), 0, x.size(0) / groups.size),
                  attr::ReduceScatter{.dim = 0, .groups = groups}, combine);
}

Value all_gather(const Value& x, const ReplicaGroups& groups) {
  return emit(Opcode::all_gather, {x}, {x.dtype(), with(x.dims(), 0, x.size(0) * groups.size)},
              attr::AllGather{.dim = 0, .groups = groups});
}

Value all_to_all(const Value& x, const ReplicaGroups& groups) {
  return emit(Opcode::all_to_all, {x}, x.type(),
              attr::AllToAll{.split_dim = 0, .concat_dim = 0, .groups = groups});
}

const ReplicaGroups* groups_of(const Instruction& instruction) {
  return groups_in<const ReplicaGroups>(instruction.attributes.get());
}

int64_t received_bytes(const Function& function) {
  int64_t bytes = 0;
  for (const Instruction& instruction : function.body.instructions) {
    if (groups_of(instruction) != nullptr) bytes += function.types[instruction.results[0]].bytes();
  }
  return bytes;
}

void assign_chips(Function& function, const std::vector<Dims>& members) {
  int64_t channel = 0;
  for (Instruction& instruction : function.body.instructions) {
    if (groups_of(instruction) == nullptr) continue;
    Attributes attributes = *instruction.attributes;
    ReplicaGroups& groups = *groups_in<ReplicaGroups>(&attributes);
    if (groups.slot == kAllChips) groups.size = std::ssize(members[0]);
    groups.members = groups.slot == kAllChips ? range(groups.size) : members.at(groups.slot);
    groups.channel = ++channel;
    instruction.attributes = share(std::move(attributes));
  }
}

Function without_peers(const Function& function) { return PeerRemover(function).rebuild(); }

}  // namespace systole::hlo

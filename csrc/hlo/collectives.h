#pragma once

#include "hlo/attributes.h"
#include "hlo/reduction.h"

// Collectives along the first dimension. A fragment names a group only by its slot, so it is the
// same on all ranks, and whatever other groups its program has.
namespace systole::hlo {

Value all_reduce(const Value& x, const ReplicaGroups& groups, const Combiner& combine);
Value reduce_scatter(const Value& x, const ReplicaGroups& groups, const Combiner& combine);
Value all_gather(const Value& x, const ReplicaGroups& groups);
Value all_to_all(const Value& x, const ReplicaGroups& groups);

// Null unless the instruction is a collective.
const ReplicaGroups* groups_of(const Instruction& instruction);
// Of the results of all its collectives.
int64_t received_bytes(const Function& function);

// `members` has an entry for each slot, and each entry has all of the program's chips.
void assign_chips(Function& function, const std::vector<Dims>& members);
// For one chip alone. Its results are nearly those of ranks that all hold the same values.
Function without_peers(const Function& function);

}  // namespace systole::hlo

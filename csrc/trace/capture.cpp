#include "trace/capture.h"

#include "hlo/inlining.h"

namespace systole::trace {

using hlo::Id;
using hlo::Ids;

hlo::FragmentPtr merge(const Tape& tape, std::span<const Slot> results) {
  auto whole = std::make_shared<hlo::Fragment>();
  hlo::Function& function = whole->function;
  const Ids& parameters = function.body.parameters;
  for (const ArrayPtr& input : tape.inputs()) add_parameter(function, *input->type);
  whole->array_count = parameters.size();
  whole->word_count = tape.words().size();

  Ids slots, statuses;
  const auto id_of = [&](Slot slot) { return slot < 0 ? parameters[~slot] : slots[slot]; };
  for (const Node& node : tape.nodes()) {
    const hlo::Fragment& part = *node.fragment;
    Ids arguments;
    for (Slot slot : tape.operands(node)) arguments.push_back(id_of(slot));
    for (const hlo::ScalarSlot& scalar : part.scalars) {
      arguments.push_back(add_parameter(function, {scalar.dtype, {}}));
      whole->scalars.push_back(scalar);
    }
    const Ids values = inline_call(function, part.function, arguments, {}, node.location());
    slots.insert(slots.end(), values.begin(), values.begin() + std::ssize(part.results));
    statuses.insert(statuses.end(), values.begin() + std::ssize(part.results), values.end());
    for (const hlo::Check& check : part.checks) {
      whole->checks.push_back({check.kind, concat(check.message, " (in ", node.op->name, ")")});
    }
    whole->has_matmul = whole->has_matmul || part.has_matmul;
  }

  CacheKey key;
  tape.add_nodes_to(key);
  for (Slot slot : results) {
    function.body.results.push_back(id_of(slot));
    whole->results.push_back(std::make_shared<Type>(function.types[id_of(slot)]));
    key.add(slot);
  }
  function.body.results.insert(function.body.results.end(), statuses.begin(), statuses.end());
  hlo::prune(function);
  whole->skeleton = std::make_shared<hlo::Skeleton>(function);

  key.add(results.size());
  // An input that no node reads has left no trace in the tape's key.
  for (const ArrayPtr& input : tape.inputs())
    key.add(std::hash<std::string>()(concat(*input->type)));
  const std::string_view bytes(reinterpret_cast<const char*>(key.view().data()),
                               key.view().size_bytes());
  whole->digest = {static_cast<int64_t>(KeyHash()(key.view())),
                   static_cast<int64_t>(std::hash<std::string_view>()(bytes))};
  return whole;
}

}  // namespace systole::trace

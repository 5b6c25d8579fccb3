#include "hlo/inlining.h"

#include <algorithm>

#include "hlo/attributes.h"

namespace systole::hlo {
namespace {

Ids renamed(Ids ids, const Ids& names) {
  for (Id& id : ids) id = names[id];
  return ids;
}

Block renamed(Block block, const Ids& names) {
  block.parameters = renamed(block.parameters, names);
  block.results = renamed(block.results, names);
  for (Instruction& instruction : block.instructions) {
    instruction.operands = renamed(instruction.operands, names);
    instruction.results = renamed(instruction.results, names);
    for (Block& region : instruction.regions) region = renamed(std::move(region), names);
  }
  return block;
}

}  // namespace

Id define(Function& function, Type type) {
  function.types.push_back(std::move(type));
  return static_cast<Id>(function.types.size()) - 1;
}

Id add_parameter(Function& function, Type type) {
  return function.body.parameters.emplace_back(define(function, std::move(type)));
}

Ids inline_call(Function& caller, const Function& callee, const Ids& arguments,
                std::optional<Precision> precision, Location location) {
  Ids names;
  for (const Type& type : callee.types) names.push_back(define(caller, type));
  for (size_t i = 0; i < arguments.size(); ++i) names[callee.body.parameters[i]] = arguments[i];
  Block body = renamed(callee.body, names);
  for_each_instruction(body, [&](Instruction& each) {
    if (precision) choose_precision(each, *precision);
    if (each.location.op == nullptr) each.location = location;
  });
  std::ranges::move(body.instructions, std::back_inserter(caller.body.instructions));
  return body.results;
}

Ids inline_formula(Function& caller, const Ids& arguments, const RegionBody& formula) {
  Builder builder;
  Values parameters;
  for (Id id : arguments) parameters.push_back(builder.parameter(caller.types[id]));
  return inline_call(caller, builder.finish(formula(parameters)), arguments);
}

}  // namespace systole::hlo

#include "hlo/rebuilder.h"

namespace systole::hlo {

Rebuilder::Rebuilder(const Function& function)
    : original_(function), values_(function.types.size()) {}

Function Rebuilder::rebuild() {
  Values parameters;
  for (Id id : original_.body.parameters) parameters.push_back(builder_.parameter(type_of(id)));
  return builder_.finish(rewrite_body(parameters));
}

Values Rebuilder::run(const Block& block, const Values& arguments) {
  for (size_t i = 0; i < block.parameters.size(); ++i) values_[block.parameters[i]] = arguments[i];
  const Location outer = builder_.location;
  for (const Instruction& instruction : block.instructions) {
    builder_.location = instruction.location;
    Values results = rewrite(instruction, values_of(instruction.operands));
    for (size_t i = 0; i < results.size(); ++i)
      values_[instruction.results[i]] = std::move(results[i]);
  }
  builder_.location = outer;
  return values_of(block.results);
}

Values Rebuilder::copy(const Instruction& instruction, const Values& operands) {
  std::vector<Block> regions;
  for (const Block& region : instruction.regions) {
    regions.push_back(builder_.region(types_of(region.parameters), [&](const Values& arguments) {
      return run(region, arguments);
    }));
  }
  return builder_.append(instruction.opcode, operands, types_of(instruction.results),
                         instruction.attributes, std::move(regions), instruction.hint);
}

Reducer Rebuilder::reducer_of(const Instruction& instruction) {
  return [this, &instruction](Values both, const Values& right) {
    both.insert(both.end(), right.begin(), right.end());
    return run(instruction.regions[0], both);
  };
}

std::vector<Type> Rebuilder::types_of(const Ids& ids) const {
  std::vector<Type> types;
  types.reserve(ids.size());
  for (Id id : ids) types.push_back(type_of(id));
  return types;
}

Values Rebuilder::values_of(const Ids& ids) const {
  Values values;
  values.reserve(ids.size());
  for (Id id : ids) values.push_back(values_[id]);
  return values;
}

}  // namespace systole::hlo

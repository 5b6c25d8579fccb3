#include "hlo/regions.h"

#include "base/invariant.h"

namespace systole::hlo {
namespace {

class Copier {
 public:
  explicit Copier(const Function& function) : function_(function), values_(function.types.size()) {}

  Values copy(const Block& block, const Values& arguments) {
    expect(arguments.size() == block.parameters.size(), "a function got other arguments");
    bind(block.parameters, arguments);
    Builder& builder = Builder::current();
    for (const Instruction& instruction : block.instructions) {
      std::vector<Block> regions;
      for (const Block& region : instruction.regions) {
        regions.push_back(builder.region(types_of(region.parameters),
                                         [&](const Values& given) { return copy(region, given); }));
      }
      bind(instruction.results,
           builder.append(instruction.opcode, values_of(instruction.operands),
                          types_of(instruction.results), instruction.attributes, std::move(regions),
                          instruction.hint));
    }
    return values_of(block.results);
  }

 private:
  void bind(const Ids& ids, const Values& values) {
    for (size_t i = 0; i < ids.size(); ++i) {
      expect(values[i].type() == function_.types[ids[i]], "a function got ", values[i].type(),
             " in place of ", function_.types[ids[i]]);
      values_[ids[i]] = values[i];
    }
  }

  std::vector<Type> types_of(const Ids& ids) const {
    std::vector<Type> types;
    for (Id id : ids) types.push_back(function_.types[id]);
    return types;
  }

  Values values_of(const Ids& ids) const {
    Values values;
    for (Id id : ids) values.push_back(values_[id]);
    return values;
  }

  const Function& function_;
  // By the function's Id.
  Values values_;
};

}  // namespace

Values branch(const Value& condition, const std::function<Values()>& if_true,
              const std::function<Values()>& if_false) {
  Builder& builder = Builder::current();
  const Value index = condition.to(i32);
  std::vector<Block> regions;
  std::array<std::vector<Type>, 2> types;
  for (const auto* side : {&if_false, &if_true}) {
    regions.push_back(builder.region({}, [&](const Values& /*none*/) {
      const Values results = (*side)();
      for (const Value& result : results) types[regions.size()].push_back(result.type());
      return results;
    }));
  }
  expect(types[0] == types[1], "two branches must return the same types");
  return builder.append(Opcode::branch, {index}, types[0], {}, std::move(regions));
}

Values inlined(const Function& function, const Values& arguments) {
  return Copier(function).copy(function.body, arguments);
}

}  // namespace systole::hlo

#pragma once

#include "hlo/reduction.h"

namespace systole::hlo {

// Makes a function anew through the builder, so that a pass can put formulas in place of its
// instructions.
class Rebuilder {
 public:
  explicit Rebuilder(const Function& function);
  virtual ~Rebuilder() = default;
  Rebuilder(const Rebuilder&) = delete;
  Rebuilder& operator=(const Rebuilder&) = delete;

  Function rebuild();

 protected:
  virtual Type type_of(Id id) const { return original_.types[id]; }
  virtual Values rewrite(const Instruction& instruction, const Values& operands) = 0;
  virtual Values rewrite_body(const Values& parameters) { return run(original_.body, parameters); }

  Values run(const Block& block, const Values& arguments);
  // The same instruction on other operands.
  Values copy(const Instruction& instruction, const Values& operands);
  // The instruction's region, to be used in another.
  Reducer reducer_of(const Instruction& instruction);

  const Function& original_;
  Builder builder_;

 private:
  std::vector<Type> types_of(const Ids& ids) const;
  Values values_of(const Ids& ids) const;

  // By the original's Id.
  Values values_;
};

}  // namespace systole::hlo

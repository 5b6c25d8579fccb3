#include "target/cpu/small_loops.h"

#include "hlo/rebuilder.h"

namespace systole::target::cpu {
namespace {

using namespace hlo;

bool is_small(const Value& x) { return x.type().bytes() < kSmallLoopBytes; }

class BarrierDropper final : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 private:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (loops_ > 0 && instruction.opcode == Opcode::optimization_barrier && is_small(operands[0]))
      return operands;
    const int is_loop = instruction.opcode == Opcode::while_loop ? 1 : 0;
    loops_ += is_loop;
    Values results = copy(instruction, operands);
    loops_ -= is_loop;
    return results;
  }

  // How many enclose the instruction that is being rewritten.
  int loops_ = 0;
};

}  // namespace

Function without_barriers_in_small_loops(const Function& function) {
  bool has_loop = false;
  for_each_instruction(function.body, [&](const Instruction& instruction) {
    has_loop = has_loop || instruction.opcode == Opcode::while_loop;
  });
  return has_loop ? BarrierDropper(function).rebuild() : function;
}

}  // namespace systole::target::cpu

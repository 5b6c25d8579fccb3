#include "target/cpu/narrow_products.h"

#include "hlo/rebuilder.h"
#include "target/cpu/small_loops.h"

namespace systole::target::cpu {
namespace {

using namespace hlo;

class ProductGuard final : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 private:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (instruction.opcode != Opcode::dot_general) return copy(instruction, operands);
    const Value &a = operands[0], &b = operands[1];
    const DType dtype = type_of(instruction.results[0]).dtype;
    if ((a.dtype() != bf16 && a.dtype() != i8) || a.dtype() == dtype)
      return copy(instruction, operands);
    // It might be in a loop that can hold no barrier.
    if (std::max(a.type().bytes(), b.type().bytes()) < kSmallLoopBytes)
      return copy(instruction, {a.to(dtype), b.to(dtype)});
    return copy(instruction, {barrier(a), b});
  }
};

}  // namespace

Function with_safe_narrow_products(const Function& function) {
  return ProductGuard(function).rebuild();
}

}  // namespace systole::target::cpu

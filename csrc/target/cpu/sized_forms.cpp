#include "target/cpu/sized_forms.h"

#include <algorithm>

#include "hlo/attributes.h"
#include "hlo/rebuilder.h"

namespace systole::target::cpu {
namespace {

// LLVM unrolls a loop of up to kMostFolded steps, and then vectorises the one around it.
constexpr int64_t kMostFolded = 16, kLeastFolded = 4, kLanes = 16;
// A smaller array gains more from fusing with its neighbours.
constexpr int64_t kLeastElements = 4096;

// Into how many pieces to cut `dim`. The innermost keeps a vector's width.
int64_t pieces_of(const Value& x, int64_t dim) {
  const int64_t size = x.size(dim);
  const bool innermost = product(drop(x.dims(), range(dim + 1))) == 1;
  const int64_t most = std::min(kMostFolded, innermost ? size / kLanes : size);
  for (int64_t pieces = most; pieces >= kLeastFolded; --pieces) {
    if (size % pieces == 0) return pieces;
  }
  return most;
}

// XLA's CPU backend combines one element at a time. This first lays pieces of the array on top of
// each other, which vectorises, until little is left.
Value reduce_in_stages(Value x, const Value& initial, const Dims& dims, const Combiner& combine) {
  while (x.numel() >= kLeastElements) {
    const int64_t dim = std::ranges::max(dims, {}, [&](int64_t d) { return pieces_of(x, d); });
    const int64_t pieces = pieces_of(x, dim);
    if (pieces < kLeastFolded) break;
    const int64_t length = x.size(dim) / pieces, rest = x.size(dim) % pieces;
    const Value folded = barrier(reduce(reshape(narrow(x, dim, 0, pieces * length),
                                                inserted(with(x.dims(), dim, length), dim, pieces)),
                                        initial, {dim}, combine));
    x = rest == 0 ? folded
                  : barrier(concatenate({folded, reduce(narrow(x, dim, pieces * length, rest),
                                                        initial, {dim}, combine, true)},
                                        dim));
  }
  return reduce(x, initial, dims, combine);
}

class FormChooser : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 protected:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (instruction.hint == kStages) {
      const auto combine = [&](const Value& a, const Value& b) {
        return run(instruction.regions[0], {a, b})[0];
      };
      return {reduce_in_stages(operands[0], operands[1],
                               attributes_of<attr::Reduce>(instruction).dims, combine)};
    }
    if (instruction.hint == kTransposedLeft) return {multiply(instruction, operands)};
    if (instruction.hint != kOneLoop) return copy(instruction, operands);
    const Value& x = operands[0];
    if (x.numel() < kLeastElements || x.size(-1) >= kLanes) return operands;
    return {reshape(barrier(flatten(x)), x.dims())};
  }

 private:
  // The CPU copies a transposed left operand element by element. For a weight's gradient over many
  // rows, it can be cheaper to do that to the right operand and to the result.
  Value multiply(const Instruction& instruction, const Values& operands) {
    const Value &a = operands[0], &b = operands[1];
    const DType dtype = type_of(instruction.results[0]).dtype;
    attr::Dot attributes = attributes_of<attr::Dot>(instruction);
    if (a.numel() - b.numel() <= 2 * a.size(0) * b.size(1))
      return emit(Opcode::dot_general, operands, {dtype, {a.size(0), b.size(1)}}, attributes);
    std::swap(attributes.contraction.left, attributes.contraction.right);
    return transpose(
        barrier(emit(Opcode::dot_general, {b, a}, {dtype, {b.size(1), a.size(0)}}, attributes)),
        {1, 0});
  }
};

}  // namespace

Function with_sized_forms(const Function& function) { return FormChooser(function).rebuild(); }

}  // namespace systole::target::cpu

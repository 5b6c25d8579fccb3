#include "target/cpu/sized_forms.h"

#include <algorithm>

#include "hlo/attributes.h"
#include "hlo/rebuilder.h"

namespace systole::target::cpu {
namespace {

// LLVM unrolls a loop of up to kMostFolded steps, and then vectorises the one around it.
constexpr int64_t kMostFolded = 16, kLeastFolded = 4, kLanes = 16;

// Into how many pieces to cut `dim`. The innermost keeps a vector's width.
int64_t pieces_of(const Value& x, int64_t dim, int64_t limit) {
  const int64_t size = x.size(dim);
  const bool innermost = product(drop(x.dims(), range(dim + 1))) == 1;
  const int64_t most = std::min(limit, innermost ? size / kLanes : size);
  for (int64_t pieces = most; pieces >= kLeastFolded; --pieces) {
    if (size % pieces == 0) return pieces;
  }
  return most;
}

// XLA's CPU backend combines one element at a time. So this folds until little is left.
Value reduce_in_stages(Value x, const Value& initial, const Dims& dims, const Combiner& combine) {
  while (x.numel() >= kLeastStagedElements) {
    const Value folded = folded_once(x, initial, dims, combine, kMostFolded);
    if (!folded.defined()) break;
    x = folded;
  }
  return reduce(x, initial, dims, combine);
}

// A maximum or minimum along the rows of a large array, as in argmax.
bool finds_extremes(const Instruction& instruction, const Values& operands) {
  constexpr int64_t kLeastElements = 32 << 10;
  if (instruction.opcode != Opcode::reduce || operands.size() != 2) return false;
  const Value& x = operands[0];
  const std::vector<Instruction>& formula = instruction.regions[0].instructions;
  return x.numel() >= kLeastElements && item_size(x.dtype()) >= 4 && formula.size() == 1 &&
         (formula[0].opcode == Opcode::maximum || formula[0].opcode == Opcode::minimum) &&
         contains(attributes_of<attr::Reduce>(instruction).dims, x.rank() - 1);
}

class FormChooser : public Rebuilder {
 public:
  using Rebuilder::Rebuilder;

 protected:
  Values rewrite(const Instruction& instruction, const Values& operands) override {
    if (instruction.hint == kStages || finds_extremes(instruction, operands)) {
      const auto combine = [&](const Value& a, const Value& b) {
        return run(instruction.regions[0], {a, b})[0];
      };
      return {reduce_in_stages(operands[0], operands[1],
                               attributes_of<attr::Reduce>(instruction).dims, combine)};
    }
    if (instruction.hint != kOneLoop) return copy(instruction, operands);
    const Value& x = operands[0];
    if (x.numel() < kLeastStagedElements || x.size(-1) >= kLanes) return operands;
    return {reshape(barrier(flatten(x)), x.dims())};
  }
};

}  // namespace

Value folded_once(const Value& x, const Value& initial, const Dims& dims, const Combiner& combine,
                  int64_t most_pieces) {
  const int64_t dim = std::ranges::max(dims, {}, [&](int64_t d) {
    const int64_t pieces = pieces_of(x, d, most_pieces);
    return std::pair(pieces, pieces > 0 && x.size(d) % pieces == 0);
  });
  const int64_t pieces = pieces_of(x, dim, most_pieces);
  if (pieces < kLeastFolded) return {};
  const int64_t length = x.size(dim) / pieces, rest = x.size(dim) % pieces;
  const Value folded = barrier(reduce(reshape(narrow(x, dim, 0, pieces * length),
                                              inserted(with(x.dims(), dim, length), dim, pieces)),
                                      initial, {dim}, combine));
  if (rest == 0) return folded;
  return barrier(concatenate(
      {folded, reduce(narrow(x, dim, pieces * length, rest), initial, {dim}, combine, true)}, dim));
}

Function with_sized_forms(const Function& function) { return FormChooser(function).rebuild(); }

}  // namespace systole::target::cpu

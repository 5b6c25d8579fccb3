#pragma once

#include "hlo/attributes.h"
#include "hlo/rebuilder.h"
#include "padding/sizes.h"

namespace systole::padding {

// One instruction, with its operands padded.
struct PaddedOp {
  Sizes& sizes;
  const hlo::Instruction& instruction;
  Values operands;
  // How the operands are padded, and how the results must be.
  std::vector<Axes> in, out;
  // Of the first result.
  DType dtype;
  // For each number in its hlo::size_fields, whether it varies.
  std::vector<bool> varying;
  // By operand: whether it is an offset that is known to be in range.
  std::vector<bool> in_range;
  hlo::Reducer region;

  template <class Kind>
  const Kind& attributes() const {
    return hlo::attributes_of<Kind>(instruction);
  }
  // The entries of one of its size fields. `field` must be the attributes' own member, not a copy.
  std::vector<Number> numbers(const Dims& field) const;
  // Moves the padding of these dimensions of an operand to their ends.
  void make_contiguous(size_t operand, const Dims& dims);
  // A result in the layout that it should have, from one that is contiguous along `dims`.
  Value finish(const Value& x, const Dims& dims, size_t result = 0) const;
};

// Each function below is the rule for one op, and returns the padded results. If it returns none,
// the same instruction will do, on the operands as the rule has left them. A rule that cannot pad
// its instruction fails a `require`, and the whole fragment then runs at its exact sizes.

// movement_rules.cpp
Values pad_bitcast(PaddedOp& op);
Values pad_broadcast(PaddedOp& op);
Values pad_collective(PaddedOp& op);
Values pad_concatenate(PaddedOp& op);
Values pad_dynamic_slice(PaddedOp& op);
Values pad_dynamic_update_slice(PaddedOp& op);
Values pad_gather(PaddedOp& op);
Values pad_iota(PaddedOp& op);
Values pad_pad(PaddedOp& op);
Values pad_reshape(PaddedOp& op);
Values pad_reverse(PaddedOp& op);
Values pad_scatter(PaddedOp& op);
Values pad_slice(PaddedOp& op);

// reduction_rules.cpp
Values pad_convolution(PaddedOp& op);
Values pad_dot(PaddedOp& op);
Values pad_fft(PaddedOp& op);
Values pad_reduce(PaddedOp& op);
Values pad_reduce_window(PaddedOp& op);
Values pad_sort(PaddedOp& op);
Values pad_top_k(PaddedOp& op);

}  // namespace systole::padding

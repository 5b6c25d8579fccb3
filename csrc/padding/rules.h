#pragma once

#include "hlo/rebuilder.h"
#include "padding/sizes.h"

namespace systole::padding {

// One instruction, with its operands padded.
struct Site {
  Sizes& sizes;
  const hlo::Instruction& instruction;
  Values operands;
  // Of the operands and of the results.
  std::vector<Axes> in, out;
  DType dtype;
  // Its lists that hold sizes, by their position among all its lists.
  std::vector<std::vector<Number>> numbers;
  // By operand: whether it is an offset that is known to be in range.
  std::vector<bool> in_range;
  hlo::Reducer region;

  const Dims& list(size_t position) const { return instruction.attributes.lists[position]; }
  // Moves the padding of these dimensions of an operand to their ends.
  void straighten(size_t operand, const Dims& dims);
  // A result in the layout that it should have, from one that is plain along `dims`.
  Value finish(const Value& x, const Dims& dims, size_t result = 0) const;
};

// Returns the results. Or it returns nothing, and the same instruction will do on the operands as
// the rule has left them. A rule throws where it cannot pad the instruction.
using Rule = Values (*)(Site&);

// movement_rules.cpp
Values pad_bitcast(Site& site);
Values pad_broadcast(Site& site);
Values pad_concatenate(Site& site);
Values pad_dynamic_slice(Site& site);
Values pad_dynamic_update_slice(Site& site);
Values pad_gather(Site& site);
Values pad_iota(Site& site);
Values pad_pad(Site& site);
Values pad_reshape(Site& site);
Values pad_reverse(Site& site);
Values pad_scatter(Site& site);
Values pad_slice(Site& site);

// reduction_rules.cpp
Values pad_convolution(Site& site);
Values pad_dot(Site& site);
Values pad_reduce(Site& site);
Values pad_reduce_window(Site& site);
Values pad_sort(Site& site);
Values pad_top_k(Site& site);

}  // namespace systole::padding

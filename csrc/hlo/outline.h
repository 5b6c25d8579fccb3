#pragma once

#include "hlo/ir.h"

namespace systole::hlo {

// A function apart from its sizes, and those sizes. Two functions of one structure have their
// numbers in the same places, so they can be compared number by number.
struct Outline {
  explicit Outline(const Function& function);

  uint64_t structure = 0;
  // Of the structure and the numbers.
  uint64_t hash = 0;
  // Whether all its instructions can work on padded arrays. If not, the structure and the numbers
  // are only those of its parameters and results.
  bool can_pad = true;
  // Each value's dimensions, and after those of an instruction's last result, its `size_lists`.
  Dims numbers;
  // By Id, where its dimensions start in `numbers`; -1 if they are not there.
  std::vector<int32_t> places;
};

// Which of an instruction's lists hold sizes, offsets or a constant, and no numbers of dimensions.
const Dims& size_lists(std::string_view name);

}  // namespace systole::hlo

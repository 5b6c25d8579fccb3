#pragma once

#include <span>

#include "hlo/ir.h"

namespace systole::hlo {

// A function, split into its structure and its numbers: the sizes, offsets and constants. Two
// functions of one structure have their numbers in the same order, so comparing the two lists shows
// what varies from call to call.
struct Skeleton {
  explicit Skeleton(const Function& function);

  // A hash of all but the numbers.
  uint64_t structure = 0;
  // Of the structure and the numbers.
  uint64_t hash = 0;
  // Whether all its instructions can work on padded arrays. If not, the structure and the numbers
  // are only those of its parameters and results.
  bool can_pad = true;
  // Each value's dimensions, and after those of an instruction's last result, its `size_fields`.
  Dims numbers;
  // By Id, where its dimensions start in `numbers`; -1 if they are not there.
  std::vector<int32_t> offsets;
};

// The fields of an instruction's attributes that are among a skeleton's numbers, in their order.
using SizeFields = std::vector<std::span<const int64_t>>;
SizeFields size_fields(const Instruction& instruction);

}  // namespace systole::hlo

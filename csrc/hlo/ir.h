#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/type.h"

namespace systole::hlo {

// Names a value inside one Function, nested regions included.
using Id = int;

struct Instruction;

struct Block {
  std::vector<Id> parameters;
  std::vector<Instruction> instructions;
  std::vector<Id> results;
};

// Sizes stay data until they are printed. In `text`, "@0" stands for lists[0] as an MLIR array,
// "$0" for it as bare numbers, "$X" for its one number in hexadecimal, "$W" for the last two lists
// as rows of a low and a high edge, and "$P" for the matmul precision.
struct Attributes {
  std::string text;
  std::vector<Dims> lists;
};

struct Instruction {
  std::string_view name;  // Without a dialect, it is StableHLO's.
  std::vector<Id> operands;
  std::vector<Id> results;
  Attributes attributes;
  std::vector<Block> regions;
};

struct Function {
  std::vector<Type> types;  // By Id.
  Block body;
};

// Whether each element of its result comes from just those at the same place in its operands.
bool is_elementwise(std::string_view name);

// Removes the instructions that no result needs, and returns which values remain in use.
std::vector<bool> prune(Function& function);

}  // namespace systole::hlo

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/type.h"
#include "hlo/opcode.h"

namespace systole::hlo {

// Names a value inside one Function, nested regions included.
using Id = int;
using Ids = std::vector<Id>;

// Passes of bfloat16 that a TPU spends on a float32 matmul: one, three or six.
enum class Precision : uint8_t { fastest, high, highest };

// Defined in hlo/attributes.h, which only the files that make or read attributes have to compile.
struct Attributes;
using AttributesPtr = std::shared_ptr<const Attributes>;

// A note for one of a target's passes, which defines the other values. It never changes what an
// instruction computes, so all other code keeps it without reading it.
enum class Hint : uint8_t { none };
// A new hint, for a constant at namespace scope. `name` must be a literal. An instruction with the
// hint prints under that name, so digests tell it apart, and XLA refuses one that no pass rewrote.
Hint define_hint(std::string_view name);
std::string_view name_of(Hint hint);

// A file's path, and a line's number.
using SourceLine = std::pair<std::string, int64_t>;

// What an instruction was made for, so that XLA's profiles and errors can name it. Either part may
// be null, and what they point to lives as long as the process. No key or digest depends on it.
struct Location {
  const std::string* op = nullptr;
  const SourceLine* line = nullptr;

  auto operator<=>(const Location&) const = default;
};

struct Instruction;

struct Block {
  Ids parameters;
  std::vector<Instruction> instructions;
  Ids results;
};

struct Instruction {
  Opcode opcode;
  Ids operands;
  Ids results;
  // Null if the op has none.
  AttributesPtr attributes;
  std::vector<Block> regions;
  Hint hint = Hint::none;
  Location location = {};
};

struct Function {
  std::vector<Type> types;  // By Id.
  Block body;
};

// Visits each instruction, and then those in its regions. The block may be const or not.
template <class AnyBlock, class Visit>
void for_each_instruction(AnyBlock& block, const Visit& visit) {
  for (auto& instruction : block.instructions) {
    visit(instruction);
    for (auto& region : instruction.regions) for_each_instruction(region, visit);
  }
}

// Removes the instructions that no result needs, and returns which values remain in use.
std::vector<bool> prune(Function& function);

}  // namespace systole::hlo

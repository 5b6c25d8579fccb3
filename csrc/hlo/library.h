#pragma once

#include "hlo/builder.h"

// Functions that another compiler wrote. Programs call them by symbol, and carry their text.
namespace systole::hlo::library {

struct Definition {
  // Starts with "spliced_", and is the same only for the same text.
  std::string symbol;
  // Private functions, all of whose names start with the symbol.
  std::string text;
  // If only a TPU can run the text: makes another that computes the same anywhere.
  std::function<std::string()> make_stand_in;
};

// Definitions are kept for as long as the process lives.
Values call(Definition definition, const Values& operands, std::vector<Type> results);

// The text of all that `body` calls.
std::string definitions_for(std::string_view body);
// A module that was lowered for a TPU, for a plugin of another kind. Call with no lock held.
std::string with_stand_ins(std::string module);

}  // namespace systole::hlo::library

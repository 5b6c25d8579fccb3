#pragma once

#include <set>

#include "hlo/builder.h"
#include "hlo/printer.h"

// Functions that another compiler wrote. Programs call them by symbol, and carry their text.
namespace systole::hlo::library {

struct Definition {
  // The same only for the same text.
  std::string symbol;
  // Private functions, all of whose names start with the symbol.
  std::string text;
  // If only a TPU can run the text: makes another that computes the same anywhere.
  std::function<std::string()> make_stand_in;
};

// Definitions are kept for as long as the process lives.
Values call(Definition definition, const Values& operands, std::vector<Type> results);

// The symbols of the definitions that it calls. They are sorted, so equal programs get equal texts.
std::set<std::string> callees(const Function& function);

// A printed module, with the definitions that it calls still to be appended.
struct ModuleText {
  std::string main;
  std::set<std::string> callees;
  std::vector<LocationAt> locations;

  // With no locations, so it is the same wherever the ops were called.
  std::string plain() const;
  std::string located() const;
  // Located too, for a plugin that is no TPU. A stand-in calls Python, so no lock may be held.
  std::string with_stand_ins() const;
};

}  // namespace systole::hlo::library

#pragma once

#include <span>
#include <string>

#include "hlo/ir.h"

namespace systole::hlo {

// "tensor<2x3xf32>"
std::string type_text(const Type& type);

// An instruction's location, and the offset in a text at which that instruction ends.
using LocationAt = std::pair<size_t, Location>;

// A function's text with its instructions' locations, which MLIR writes as `loc(...)`.
std::string with_locations(std::string_view text, std::span<const LocationAt> locations);

// Writes the body of a StableHLO function, made of any number of inlined Functions.
class Printer {
 public:
  // Appends `function` applied to the named values, and returns the names of its results.
  std::vector<std::string> inline_call(const Function& function,
                                       std::span<const std::string> arguments);
  // It has no locations, so that it can serve as a key.
  const std::string& text() const { return text_; }
  const std::vector<LocationAt>& locations() const { return locations_; }

 private:
  void print(const Instruction& instruction);
  void print(const Block& region);
  void print_names(const Ids& ids);
  void print_types(const Ids& ids);
  void print_signature(const Ids& operands, const Ids& results);
  void name(const Ids& ids);

  std::string text_;
  std::vector<LocationAt> locations_;
  int next_name_ = 0;
  const Function* function_ = nullptr;
  std::vector<std::string> names_;
};

}  // namespace systole::hlo

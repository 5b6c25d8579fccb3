#pragma once

#include <span>

#include "hlo/ir.h"

namespace systole::hlo {

// Passes of bfloat16 that a TPU spends on a float32 matmul: one, three or six.
enum class Precision : uint8_t { fastest, high, highest };

// "tensor<2x3xf32>"
std::string type_text(const Type& type);

// Writes the body of a StableHLO function, made of any number of inlined Functions.
class Printer {
 public:
  // Appends `function` applied to the named values, and returns the names of its results.
  std::vector<std::string> inline_call(const Function& function,
                                       std::span<const std::string> arguments);
  const std::string& text() const { return text_; }

 private:
  void print(const Instruction& instruction);
  void print(const Block& region);
  void print(const Attributes& attributes);
  void print_names(const std::vector<Id>& ids);
  void print_types(const std::vector<Id>& ids);
  void print_signature(const std::vector<Id>& operands, const std::vector<Id>& results);
  void name(const std::vector<Id>& ids);

  std::string text_;
  int next_name_ = 0;
  const Function* function_ = nullptr;
  std::vector<std::string> names_;
};

}  // namespace systole::hlo

#include "hlo/printer.h"

#include <charconv>

namespace systole::hlo {

std::string type_text(const Type& type) {
  std::string text = "tensor<";
  for (int64_t size : type.dims) text.append(std::to_string(size)).append("x");
  return text.append(info(type.dtype).mlir_name).append(">");
}

std::vector<std::string> Printer::inline_call(const Function& function,
                                              std::span<const std::string> arguments) {
  function_ = &function;
  names_.assign(function.types.size(), {});
  for (size_t i = 0; i < arguments.size(); ++i) names_[function.body.parameters[i]] = arguments[i];
  for (const Instruction& instruction : function.body.instructions) print(instruction);
  std::vector<std::string> results;
  results.reserve(function.body.results.size());
  for (Id id : function.body.results) results.push_back(names_[id]);
  return results;
}

void Printer::print(const Instruction& instruction) {
  name(instruction.results);
  text_ += "  ";
  print_names(instruction.results);
  text_ += instruction.name.find('.') == std::string_view::npos ? " = \"stablehlo." : " = \"";
  text_.append(instruction.name).append("\"(");
  print_names(instruction.operands);
  text_ += ')';
  for (size_t i = 0; i < instruction.regions.size(); ++i) {
    text_ += i == 0 ? " (" : ", ";
    print(instruction.regions[i]);
  }
  if (!instruction.regions.empty()) text_ += ')';
  if (!instruction.attributes.text.empty()) print(instruction.attributes);
  print_signature(instruction.operands, instruction.results);
}

void Printer::print(const Block& region) {
  name(region.parameters);
  text_ += "{\n  ^bb0(";
  for (size_t i = 0; i < region.parameters.size(); ++i) {
    const Id id = region.parameters[i];
    text_.append(i > 0 ? ", " : "").append(names_[id]).append(": ");
    text_ += type_text(function_->types[id]);
  }
  text_ += "):\n";
  for (const Instruction& instruction : region.instructions) print(instruction);
  text_ += "  \"stablehlo.return\"(";
  print_names(region.results);
  text_ += ')';
  print_signature(region.results, {});
  text_ += "  }";
}

void Printer::print(const Attributes& attributes) {
  const std::string& pattern = attributes.text;
  text_ += " {";
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char mark = pattern[i];
    // An "@" before a letter starts a symbol.
    if (mark != '$' && (mark != '@' || pattern[i + 1] > '9')) {
      text_ += mark;
    } else if (pattern[++i] == 'P') {
      text_ += "$P";
    } else if (pattern[i] == 'X') {
      std::array<char, 16> digits{};
      const auto bits = static_cast<uint64_t>(attributes.lists[0][0]);
      text_.append("0x").append(digits.begin(),
                                std::to_chars(digits.begin(), digits.end(), bits, 16).ptr);
    } else if (pattern[i] == 'W') {
      const Dims &low = attributes.lists.end()[-2], &high = attributes.lists.back();
      for (size_t j = 0; j < low.size(); ++j)
        text_.append(j > 0 ? ", " : "[").append(to_string({low[j], high[j]}));
      if (!low.empty()) text_ += ']';
    } else {
      const Dims& list = attributes.lists[pattern[i] - '0'];
      if (mark == '@') text_ += list.empty() ? "array<i64" : "array<i64: ";
      for (size_t j = 0; j < list.size(); ++j) {
        text_.append(j > 0 ? ", " : "").append(std::to_string(list[j]));
      }
      if (mark == '@') text_ += '>';
    }
  }
  text_ += '}';
}

void Printer::print_names(const std::vector<Id>& ids) {
  for (size_t i = 0; i < ids.size(); ++i) text_.append(i > 0 ? ", " : "").append(names_[ids[i]]);
}

void Printer::print_types(const std::vector<Id>& ids) {
  for (size_t i = 0; i < ids.size(); ++i) {
    text_.append(i > 0 ? ", " : "").append(type_text(function_->types[ids[i]]));
  }
}

void Printer::print_signature(const std::vector<Id>& operands, const std::vector<Id>& results) {
  text_ += " : (";
  print_types(operands);
  text_ += ") -> (";
  print_types(results);
  text_ += ")\n";
}

void Printer::name(const std::vector<Id>& ids) {
  for (Id id : ids) names_[id] = std::string("%v").append(std::to_string(next_name_++));
}

}  // namespace systole::hlo

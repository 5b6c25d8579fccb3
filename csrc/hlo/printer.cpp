#include "hlo/printer.h"

#include <map>

#include "hlo/attributes.h"

namespace systole::hlo {
namespace {

// Whatever the text holds, it stays inside the quotes.
std::string string_literal(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string literal = "\"";
  for (const unsigned char byte : text) {
    if (byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\') {
      literal += static_cast<char>(byte);
    } else {
      literal += {'\\', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  return literal + '"';
}

// A program is cached and passed on, so it names the file without the user's folders.
std::string location_text(const Location& location) {
  const std::string op = string_literal(*location.op);
  if (location.line == nullptr) return concat("loc(", op, ")");
  const auto& [path, number] = *location.line;
  const std::string file = string_literal(path.substr(path.rfind('/') + 1));
  return concat("loc(", op, "(", file, ":", number, ":0))");
}

}  // namespace

std::string with_locations(std::string_view text, std::span<const LocationAt> locations) {
  std::map<Location, std::string> aliases;
  std::string located, definitions;
  size_t copied = 0;
  for (const auto& [offset, location] : locations) {
    std::string& alias = aliases[location];
    if (alias.empty()) {
      alias = concat("#op", aliases.size());
      definitions += concat(alias, " = ", location_text(location), "\n");
    }
    located.append(text.substr(copied, offset - copied)).append(" loc(").append(alias).append(")");
    copied = offset;
  }
  return located.append(text.substr(copied)).append(definitions);
}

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
  const std::string_view spelling = instruction.hint == Hint::none
                                        ? traits(instruction.opcode).spelling
                                        : name_of(instruction.hint);
  text_ += spelling.find('.') == std::string_view::npos ? " = \"stablehlo." : " = \"";
  text_.append(spelling).append("\"(");
  print_names(instruction.operands);
  text_ += ')';
  for (size_t i = 0; i < instruction.regions.size(); ++i) {
    text_ += i == 0 ? " (" : ", ";
    print(instruction.regions[i]);
  }
  if (!instruction.regions.empty()) text_ += ')';
  if (instruction.attributes) {
    text_ += " {";
    print_attributes(*instruction.attributes, text_);
    text_ += '}';
  }
  print_signature(instruction.operands, instruction.results);
  if (instruction.location.op != nullptr)
    locations_.emplace_back(text_.size() - 1, instruction.location);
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

void Printer::print_names(const Ids& ids) {
  for (size_t i = 0; i < ids.size(); ++i) text_.append(i > 0 ? ", " : "").append(names_[ids[i]]);
}

void Printer::print_types(const Ids& ids) {
  for (size_t i = 0; i < ids.size(); ++i) {
    text_.append(i > 0 ? ", " : "").append(type_text(function_->types[ids[i]]));
  }
}

void Printer::print_signature(const Ids& operands, const Ids& results) {
  text_ += " : (";
  print_types(operands);
  text_ += ") -> (";
  print_types(results);
  text_ += ")\n";
}

void Printer::name(const Ids& ids) {
  for (Id id : ids) names_[id] = std::string("%v").append(std::to_string(next_name_++));
}

}  // namespace systole::hlo

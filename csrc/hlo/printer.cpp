#include "hlo/printer.h"

#include "hlo/attributes.h"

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

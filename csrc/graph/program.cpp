#include "graph/program.h"

#include <algorithm>

#include "hlo/library.h"
#include "hlo/movement.h"

namespace systole::graph {
namespace {

using Names = std::vector<std::string>;

std::string joined(const Names& names) {
  std::string text;
  for (const std::string& name : names) text.append(text.empty() ? "" : ", ").append(name);
  return text;
}

// The node's scalars, as constants or read from the vector of words from `position` on.
Names print_scalars(hlo::Printer& printer, const Tape& tape, const Node& node, const WordPlan& plan,
                    int64_t& position) {
  hlo::Builder builder;
  const hlo::Value words = builder.parameter({i32, {std::ssize(plan.passed())}});
  hlo::Values scalars;
  size_t word = node.first_word;
  for (const hlo::ScalarSlot& slot : node.fragment->scalars) {
    if (plan.baked(word)) {
      scalars.push_back(hlo::constant_scalar(std::span(tape.words()).subspan(word), slot.dtype));
    } else {
      scalars.push_back(hlo::decode_scalar(words, position, slot.dtype));
      position += hlo::word_count(slot.dtype);
    }
    word += hlo::word_count(slot.dtype);
  }
  return printer.inline_call(builder.finish(scalars), Names{"%words"});
}

std::string print_status(hlo::Printer& printer, const Names& checks) {
  hlo::Builder builder;
  hlo::Values results;
  for (size_t i = 0; i < checks.size(); ++i) results.push_back(builder.parameter({i64, {}}));
  return printer.inline_call(builder.finish({hlo::stack(results, 0)}), checks)[0];
}

std::string main_text(const Names& parameters, const hlo::Printer& body, const Names& results,
                      const Names& types) {
  return concat("func.func @main(", joined(parameters), ") -> (", joined(types), ") {\n",
                body.text(), "  return ", joined(results), " : ", joined(types), "\n}\n",
                hlo::library::definitions_for(body.text()));
}

}  // namespace

WordPlan::WordPlan(const Tape& tape, const WordPlan* earlier) : values_(tape.words()) {
  for (const Node& node : tape.nodes()) {
    // A node's scalars, such as the coordinates of a slice, tend to change together.
    bool steady = true;
    for (size_t i = node.first_word;
         earlier != nullptr && i < node.first_word + node.fragment->word_count; ++i) {
      steady = steady && (!earlier->baked_[i] || earlier->values_[i] == values_[i]);
    }
    for (const hlo::ScalarSlot& slot : node.fragment->scalars) {
      const size_t first = baked_.size();
      const bool wanted = earlier != nullptr
                              ? steady && earlier->baked_[first]
                              : slot.baking == hlo::Baking::always ||
                                    (slot.baking == hlo::Baking::if_round &&
                                     hlo::is_round(std::span(values_).subspan(first), slot.dtype));
      const bool baked = wanted && !tape.meeting();
      for (int i = 0; i < hlo::word_count(slot.dtype); ++i) {
        (baked ? constant_ : passed_).push_back(baked_.size());
        baked_.push_back(baked);
      }
    }
  }
}

bool WordPlan::fits(const Tape& tape) const {
  return std::ranges::all_of(constant_, [&](uint32_t i) { return values_[i] == tape.words()[i]; });
}

std::string program_text(const Tape& tape, const WordPlan& words, bool here) {
  Names inputs, parameters;
  for (const ArrayPtr& input : tape.inputs()) {
    inputs.push_back(concat("%in", inputs.size()));
    parameters.push_back(inputs.back() + ": " + hlo::type_text(*input->type));
  }
  if (!words.passed().empty()) {
    parameters.push_back("%words: " + hlo::type_text({i32, {std::ssize(words.passed())}}));
  }

  hlo::Printer printer;
  Names slots, checks;
  int64_t word_position = 0;
  for (const Node& node : tape.nodes()) {
    Names arguments;
    for (Slot slot : tape.operands(node))
      arguments.push_back(slot < 0 ? inputs[~slot] : slots[slot]);
    if (!node.fragment->scalars.empty()) {
      std::ranges::move(print_scalars(printer, tape, node, words, word_position),
                        std::back_inserter(arguments));
    }
    const hlo::Fragment* fragment = node.fragment.get();
    if (here && tape.meeting() && tape.meeting()->stand_ins.contains(fragment))
      fragment = tape.meeting()->stand_ins.at(fragment).get();
    const Names results = printer.inline_call(fragment->function, arguments, node.precision);
    const auto first_check = results.begin() + std::ssize(node.fragment->results);
    slots.insert(slots.end(), results.begin(), first_check);
    checks.insert(checks.end(), first_check, results.end());
  }

  Names results, types;
  for (const Tape::Output& output : tape.outputs()) {
    if (output.donor != Tape::kNoDonor) {
      parameters[output.donor] += concat(" {tf.aliasing_output = ", results.size(), " : i32}");
    }
    results.push_back(slots[output.slot]);
    types.push_back(hlo::type_text(*tape.result(output).type));
  }
  if (!checks.empty()) {
    results.push_back(print_status(printer, checks));
    types.push_back(hlo::type_text({i64, {std::ssize(checks)}}));
  }
  return main_text(parameters, printer, results, types);
}

std::string standalone_text(const hlo::Fragment& fragment, std::span<const int32_t> words,
                            hlo::Precision precision) {
  hlo::Function function = fragment.function;
  function.body.results.resize(fragment.results.size());
  hlo::prune(function);
  Names arguments, parameters, types;
  for (size_t i = 0; i < fragment.array_count; ++i) {
    arguments.push_back(concat("%in", i));
    parameters.push_back(arguments.back() + ": " +
                         hlo::type_text(function.types[function.body.parameters[i]]));
  }
  hlo::Builder builder;
  hlo::Values scalars;
  for (const hlo::ScalarSlot& slot : fragment.scalars) {
    scalars.push_back(hlo::constant_scalar(words, slot.dtype));
    words = words.subspan(hlo::word_count(slot.dtype));
  }
  hlo::Printer printer;
  std::ranges::move(printer.inline_call(builder.finish(scalars), {}),
                    std::back_inserter(arguments));
  const Names results = printer.inline_call(function, arguments, precision);
  for (const hlo::TypePtr& type : fragment.results) types.push_back(hlo::type_text(*type));
  return main_text(parameters, printer, results, types);
}

}  // namespace systole::graph

#include "compile/program.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "hlo/collectives.h"
#include "hlo/inlining.h"
#include "hlo/movement.h"
#include "target/target.h"
#include "trace/relay.h"

namespace systole::compile {
namespace {

using hlo::Ids;
using Names = std::vector<std::string>;

// Fewer ops of one kind may well have equal scalars by chance.
constexpr int64_t kLeastRounds = 8;

std::string joined(const Names& names) {
  std::string text;
  for (const std::string& name : names) text.append(text.empty() ? "" : ", ").append(name);
  return text;
}

// The node's scalars, as constants or read from the vector of words.
hlo::Values scalars_of(const Tape& tape, const Node& node, const ScalarPlan& plan,
                       const hlo::Values& passed) {
  hlo::Values scalars;
  size_t word = node.first_word;
  for (const hlo::ScalarSlot& slot : node.fragment->scalars) {
    if (plan.folded(word)) {
      scalars.push_back(hlo::constant_scalar(std::span(tape.words()).subspan(word), slot.dtype));
    } else {
      scalars.push_back(hlo::decode_scalar(passed[0], plan.position(word), slot.dtype));
    }
    word += hlo::word_count(slot.dtype);
  }
  return scalars;
}

// Each result takes over the buffer of its donor, if it has one.
Source module_text(hlo::Function function, const target::Target& lowered_for,
                   std::span<const Tape::Output> outputs = {}) {
  for (const target::Target::Pass pass : lowered_for.passes) function = pass(function);
  hlo::prune(function);
  Names arguments, parameters, types;
  for (hlo::Id id : function.body.parameters) {
    arguments.push_back(concat("%in", arguments.size()));
    parameters.push_back(arguments.back() + ": " + hlo::type_text(function.types[id]));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].donor != Tape::kNoDonor)
      parameters[outputs[i].donor] += concat(" {tf.aliasing_output = ", i, " : i32}");
  }
  for (hlo::Id id : function.body.results) types.push_back(hlo::type_text(function.types[id]));
  hlo::Printer body;
  const Names results = body.inline_call(function, arguments);
  const std::string header =
      concat("func.func @main(", joined(parameters), ") -> (", joined(types), ") {\n");
  std::vector<hlo::LocationAt> locations = body.locations();
  for (hlo::LocationAt& location : locations) location.first += header.size();
  return {concat(header, body.text(), "  return ", joined(results), " : ", joined(types), "\n}\n"),
          hlo::library::callees(function), std::move(locations)};
}

}  // namespace

ScalarPlan::ScalarPlan(const Tape& tape, const ScalarPlan* earlier)
    : may_share_(!tape.rendezvous() &&
                 (earlier == nullptr || (earlier->may_share_ && earlier->shares_fit(tape)))),
      values_(tape.words()) {
  // By call, op and place in the node: the word that the others are compared with.
  std::map<std::tuple<ListCallId, const Op*, size_t, DType>, size_t> leaders;
  // Likewise for the rounds of a loop, by what the node computes, the place and the word.
  std::map<std::tuple<int64_t, size_t, int32_t>, size_t> leading_rounds;
  std::unordered_map<int64_t, int64_t> rounds;
  for (const Node& node : tape.nodes()) ++rounds[node.fragment->digest[0]];
  for (const Node& node : tape.nodes()) {
    // A node's scalars, such as the coordinates of a slice, tend to change together.
    bool steady = true;
    for (size_t i = node.first_word;
         earlier != nullptr && i < node.first_word + node.fragment->word_count; ++i) {
      steady = steady && (!earlier->folded_[i] || earlier->values_[i] == values_[i]);
    }
    for (const hlo::ScalarSlot& slot : node.fragment->scalars) {
      const size_t first = folded_.size();
      const bool wanted = earlier != nullptr
                              ? steady && earlier->folded_[first]
                              : (slot.folding == hlo::Folding::always && !tape.is_irregular()) ||
                                    (slot.folding == hlo::Folding::if_round &&
                                     hlo::is_round(std::span(values_).subspan(first), slot.dtype));
      const bool folded = wanted && !tape.rendezvous();
      const auto value = std::span(values_).subspan(first, hlo::word_count(slot.dtype));
      size_t leader = first;
      const bool may_share = may_share_ && !folded && slot.folding != hlo::Folding::always;
      const int64_t digest = node.fragment->digest[0];
      if (may_share && node.list_call) {
        const std::tuple place(node.list_call, node.op, first - node.first_word, slot.dtype);
        leader = leaders.try_emplace(place, first).first->second;
      } else if (may_share && rounds[digest] >= kLeastRounds) {
        const std::tuple place(digest, first - node.first_word, value.back());
        leader = leading_rounds.try_emplace(place, first).first->second;
      }
      const bool shared =
          leader != first && std::equal(value.begin(), value.end(), &values_[leader]);
      for (size_t i = 0; i < value.size(); ++i) {
        positions_.push_back(shared ? positions_[leader + i] : passed_.size());
        (folded ? constant_ : shared ? shared_ : passed_).push_back(first + i);
        folded_.push_back(folded);
      }
    }
  }
}

bool ScalarPlan::fits(const Tape& tape) const {
  return shares_fit(tape) &&
         std::ranges::all_of(constant_, [&](uint32_t i) { return values_[i] == tape.words()[i]; });
}

bool ScalarPlan::shares_fit(const Tape& tape) const {
  return std::ranges::all_of(
      shared_, [&](uint32_t i) { return tape.words()[i] == tape.words()[passed_[positions_[i]]]; });
}

Source source_of(const Tape& tape, const ScalarPlan& scalars, bool has_peers) {
  hlo::Function program;
  Ids inputs, passed, slots, checks;
  for (const Type* type : tape.input_types()) inputs.push_back(add_parameter(program, *type));
  if (!scalars.passed().empty())
    passed = {add_parameter(program, {i32, {std::ssize(scalars.passed())}})};

  CodeTracker codes(tape, program);
  for (const Node& node : tape.nodes()) {
    Ids arguments;
    for (Slot slot : tape.operands(node))
      arguments.push_back(slot < 0 ? inputs[~slot] : slots[slot]);
    const auto decode = [&](const hlo::Values& operands) {
      return scalars_of(tape, node, scalars, operands);
    };
    std::ranges::copy(inline_formula(program, passed, decode), std::back_inserter(arguments));
    codes.before(node, arguments);
    const Ids results =
        inline_call(program, node.fragment->function, arguments, node.precision, node.location());
    const auto first_check = results.begin() + std::ssize(node.fragment->results);
    slots.insert(slots.end(), results.begin(), first_check);
    checks.insert(checks.end(), first_check, results.end());
    codes.after(node, {first_check, results.end()});
  }

  for (const Tape::Output& output : tape.outputs())
    program.body.results.push_back(slots[output.slot]);
  if (!checks.empty()) {
    const auto status = [](const hlo::Values& all) { return hlo::Values{hlo::stack(all, 0)}; };
    program.body.results.push_back(inline_formula(program, checks, status)[0]);
  }
  if (!has_peers) program = hlo::without_peers(program);
  if (tape.rendezvous()) {
    hlo::assign_chips(program, tape.rendezvous()->chips->members);
    // All ranks compile the same text, though they may have come here by different lines.
    for_each_instruction(program.body,
                         [](hlo::Instruction& each) { each.location.line = nullptr; });
  }
  return module_text(std::move(program), tape.settings().compile->lowered_for, tape.outputs());
}

std::string standalone_text(const hlo::Fragment& fragment, std::span<const int32_t> words,
                            hlo::Precision precision, const target::Target& lowered_for) {
  const hlo::Function& function = fragment.function;
  hlo::Function program;
  Ids arguments;
  for (size_t i = 0; i < fragment.array_count; ++i)
    arguments.push_back(add_parameter(program, function.types[function.body.parameters[i]]));
  for (const hlo::ScalarSlot& slot : fragment.scalars) {
    arguments.push_back(inline_formula(program, {}, [&](const hlo::Values& /*none*/) {
      return hlo::Values{hlo::constant_scalar(words, slot.dtype)};
    })[0]);
    words = words.subspan(hlo::word_count(slot.dtype));
  }
  program.body.results = inline_call(program, function, arguments, precision);
  program.body.results.resize(fragment.results.size());
  // Preflight compiles each op of a refused program by itself, on one chip.
  if (hlo::received_bytes(program) > 0) program = hlo::without_peers(program);
  const std::string& other = lowered_for.exports_for;
  return module_text(std::move(program), other.empty() ? lowered_for : target::named(other))
      .plain();
}

}  // namespace systole::compile

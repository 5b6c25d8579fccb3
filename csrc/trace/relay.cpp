#include "trace/relay.h"

#include <algorithm>
#include <unordered_set>

#include "hlo/collectives.h"
#include "hlo/elementwise.h"
#include "hlo/movement.h"

namespace systole::trace {
namespace {

using hlo::Value;

// A code is (rank + 1) * kKinds + (kind + 1).
constexpr int32_t kKinds = 16;
// Places among a collective's words.
constexpr size_t kCodeWord = 0, kGivesWord = 2;
constexpr std::string_view kRelayMessage = "a rank sent a failed value";

FailureCode code_of(ErrorKind kind) { return static_cast<FailureCode>(kind) + 1; }

// The error state of a node's results, if all the tape's own checks pass. Null stands for a pass.
ErrorStatePtr inherited(const Node& node, const std::vector<ErrorStatePtr>& operands) {
  const auto failed =
      std::ranges::find_if(operands, [](const ErrorStatePtr& one) { return !!one; });
  if (failed == operands.end()) return nullptr;
  if (!node.view) return failed_with((*failed)->failures[0]);
  const auto errors = std::make_shared<ErrorState>(ErrorState{
      .parents = {operands[0], node.view.is_written ? operands[1] : nullptr}, .view = node.view});
  errors->settle();
  return errors->failed() ? errors : nullptr;
}

}  // namespace

FailureCode code_of(const Failures& failures) {
  if (failures.empty()) return 0;
  return failures[0]->code != 0 ? failures[0]->code : code_of(failures[0]->error.kind());
}

FailureCode sent_by(FailureCode code, int64_t rank) {
  return code > 0 && code < kKinds ? code + static_cast<FailureCode>(rank + 1) * kKinds : code;
}

Error describe(FailureCode code, const std::string& collective) {
  const auto kind = static_cast<ErrorKind>(code % kKinds - 1);
  const std::string place =
      concat("This happened on rank ", code / kKinds - 1,
             ", whose own error says more (received in ", collective, " on tpu)");
  if (kind == ErrorKind::out_of_memory) return out_of_memory(place + ".");
  const char* const gist =
      kind == ErrorKind::index ? "An index is out of range" : "A value could not be computed";
  return {kind, concat(gist, ". ", place)};
}

std::array<int32_t, 4> Role::words() const {
  return {0, static_cast<int32_t>(rank), gives ? 1 : 0, takes ? 1 : 0};
}

Value add_relay(hlo::FragmentBuilder& builder, const hlo::ReplicaGroups& groups) {
  const Value code = builder.scalar(i32), rank = builder.scalar(i32), gives = builder.scalar(i32),
              takes = builder.scalar(i32);
  const Value sent = hlo::select((code > 0) & (code < kKinds), code + (rank + 1) * kKinds, code);
  const Value highest =
      hlo::all_reduce(hlo::reshape(sent * gives, {1}), groups,
                      [](const Value& a, const Value& b) { return hlo::maximum(a, b); });
  const Value arrived = hlo::reshape(highest, {}) * takes;
  builder.check(arrived != 0, arrived, {ErrorKind::runtime, std::string(kRelayMessage)});
  return gives;
}

hlo::FragmentPtr relay_after(const hlo::Fragment& graph) {
  hlo::FragmentBuilder builder;
  hlo::Values results;
  for (const hlo::TypePtr& type : graph.results) results.push_back(builder.array(*type));
  add_relay(builder, {hlo::kAllChips, 0});
  return builder.finish(results).fragment;
}

bool is_relay(const hlo::Check& check) { return check.message == kRelayMessage; }

bool is_collective(const Node& node) {
  return node.fragment->checks.size() == 1 && is_relay(node.fragment->checks[0]);
}

int64_t count_collectives(const Tape& tape) {
  return std::ranges::count_if(tape.nodes(), is_collective);
}

bool ignores_operand(const Tape& tape, const Node& node) {
  return is_collective(node) && tape.words()[node.first_word + kGivesWord] == 0;
}

// An error state settles only with the launch that made its value, but its outcome is often known
// sooner: when all the checks behind it have passed. The host can then go on without a wait.
bool knows_inherited_failures(const Tape& tape) {
  std::vector<const ErrorState*> open;
  std::unordered_set<const ErrorState*> seen;
  for (const ArrayPtr& input : tape.inputs()) {
    if (input->errors && !input->errors->settled) open.push_back(input->errors.get());
  }
  while (!open.empty()) {
    const ErrorState& errors = *open.back();
    open.pop_back();
    if (errors.awaits_checks || errors.failed()) return false;
    for (const ErrorStatePtr& parent : errors.parents) {
      if (parent && seen.insert(parent.get()).second) open.push_back(parent.get());
    }
  }
  return true;
}

std::vector<int32_t> words_with_codes(const Tape& tape) {
  std::vector<int32_t> words = tape.words();
  std::vector<ErrorStatePtr> by_slot(tape.slot_count()), operands;
  for (const Node& node : tape.nodes()) {
    operands.clear();
    for (Slot slot : tape.operands(node)) {
      const ErrorStatePtr& errors = slot < 0 ? tape.inputs()[~slot]->errors : by_slot[slot];
      operands.push_back(errors && errors->failed() ? errors : nullptr);
    }
    const ErrorStatePtr errors = inherited(node, operands);
    if (!errors) continue;
    if (is_collective(node)) {
      // From here on the device follows it.
      words[node.first_word + kCodeWord] = code_of(errors->failures);
    } else {
      std::fill_n(by_slot.begin() + node.first_result, node.fragment->results.size(), errors);
    }
  }
  return words;
}

void CodeTracker::before(const Node& node, hlo::Ids& arguments) {
  if (!tape_.rendezvous()) return;
  of_node_.clear();
  for (Slot slot : tape_.operands(node)) {
    if (const auto code = slot < 0 ? std::nullopt : by_slot_[slot]) of_node_.push_back(*code);
  }
  if (!is_collective(node)) return;
  hlo::Id& told = arguments[node.fragment->array_count + kCodeWord];
  of_node_.push_back(told);
  told = highest(std::exchange(of_node_, {})).value_or(told);
}

void CodeTracker::after(const Node& node, const hlo::Ids& checks) {
  if (!tape_.rendezvous()) return;
  for (size_t i = 0; i < checks.size(); ++i) {
    const hlo::Check& check = node.fragment->checks[i];
    const auto code = [&](const hlo::Values& outcome) {
      const Value failed =
          is_relay(check) ? outcome[0].to(i32) : hlo::scalar(i32, code_of(check.kind));
      return hlo::Values{hlo::select(outcome[0] == hlo::kPassed, 0, failed)};
    };
    of_node_.push_back(inline_formula(program_, {checks[i]}, code)[0]);
  }
  by_slot_.insert(by_slot_.end(), node.fragment->results.size(), highest(of_node_));
}

std::optional<hlo::Id> CodeTracker::highest(hlo::Ids codes) {
  std::ranges::sort(codes);
  codes.erase(std::ranges::unique(codes).begin(), codes.end());
  if (codes.empty()) return std::nullopt;
  if (codes.size() == 1) return codes[0];
  return inline_formula(program_, codes, [](const hlo::Values& all) {
    Value result = all[0];
    for (size_t i = 1; i < all.size(); ++i) result = hlo::maximum(result, all[i]);
    return hlo::Values{result};
  })[0];
}

}  // namespace systole::trace

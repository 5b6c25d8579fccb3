#include "execute/checks.h"

#include <algorithm>

#include "trace/relay.h"

namespace systole::graph {
namespace {

bool in_doubt(const VerdictPtr& verdict) { return verdict && !verdict->passed(); }

Error describe(const Op& op, const hlo::Check& check, int64_t detail) {
  std::string message = check.message;
  if (const size_t at = message.find("{}"); at != std::string::npos)
    message.replace(at, 2, std::to_string(detail));
  return {check.kind, concat(message, " (in ", op.name, " on tpu)")};
}

}  // namespace

std::unique_ptr<Checks> Checks::trace(const Tape& tape) {
  const auto doubted = [](const ArrayPtr& input) { return in_doubt(input->verdict); };
  if (!tape.has_checks() && std::ranges::none_of(tape.inputs(), doubted)) return nullptr;

  auto checks = std::make_unique<Checks>();
  std::vector<VerdictPtr> by_slot(tape.slot_count());
  for (const Node& node : tape.nodes()) {
    const std::span<const Slot> operands = tape.operands(node);
    const auto verdict_of = [&](Slot slot) -> const VerdictPtr& {
      return slot < 0 ? tape.inputs()[~slot]->verdict : by_slot[slot];
    };
    VerdictPtr verdict;
    if (!node.window) {
      for (Slot slot : operands.first(ignores_operand(tape, node) ? 0 : operands.size()))
        verdict = checks->merge(verdict, verdict_of(slot));
    } else if (const VerdictPtr& array = verdict_of(operands[0]); node.window.is_written) {
      const VerdictPtr& value = verdict_of(operands[1]);
      if (in_doubt(array) || in_doubt(value))
        verdict = checks->add_verdict(array, value, node.window);
    } else if (in_doubt(array)) {
      verdict = array->is_partial() ? checks->add_verdict(array, nullptr, node.window) : array;
    }
    if (!node.fragment->checks.empty()) {
      verdict = checks->add_verdict(verdict, nullptr);
      verdict->awaits_checks = true;
    }
    for (const hlo::Check& check : node.fragment->checks) {
      checks->pending_.push_back({verdict, node.op, node.thread, {node.fragment, &check}});
    }
    std::fill_n(by_slot.begin() + node.first_result, node.fragment->results.size(), verdict);
  }
  for (const Tape::Output& output : tape.outputs())
    tape.result(output).verdict = by_slot[output.slot];
  return checks;
}

VerdictPtr Checks::merge(const VerdictPtr& a, const VerdictPtr& b) {
  const auto covers = [](const VerdictPtr& one, const VerdictPtr& other) {
    return one == other || (!one->window && (one->parents[0] == other || one->parents[1] == other));
  };
  if (!in_doubt(b)) return a;
  // Through any op but a view, a failure in a part of an operand spoils all of the result.
  if (!b->is_partial() && (!a || covers(b, a))) return b;
  return a && covers(a, b) ? a : add_verdict(a, b);
}

VerdictPtr Checks::add_verdict(VerdictPtr a, VerdictPtr b, Window window) {
  return verdicts_.emplace_back(std::make_shared<Verdict>(
      Verdict{.parents = {std::move(a), std::move(b)}, .window = std::move(window)}));
}

void Checks::fetch(pjrt::Buffer status) {
  status_ = std::move(status);
  results_.assign(pending_.size(), hlo::kPassed);
  fetched_ = status_.download({i64, {std::ssize(results_)}}, results_.data());
}

void Checks::settle(FailureLog& log) {
  for (size_t i = 0; i < results_.size(); ++i) {
    if (results_[i] == hlo::kPassed) continue;
    const Pending& pending = pending_[i];
    pending.verdict->failures.push_back(
        is_relay(*pending.check)
            ? log.receive(static_cast<FailureCode>(results_[i]), pending.op->name, pending.thread)
            : log.add(describe(*pending.op, *pending.check, results_[i]), pending.thread));
  }
  for (const VerdictPtr& verdict : verdicts_) {
    verdict->settle();
    spoiled_any_ = spoiled_any_ || verdict->failed();
  }
}

}  // namespace systole::graph

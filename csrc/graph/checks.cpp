#include "graph/checks.h"

#include <algorithm>

namespace systole::graph {
namespace {

constexpr size_t kMostFailuresPerValue = 64;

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
    VerdictPtr verdict;
    for (Slot slot : tape.operands(node)) {
      verdict = checks->merge(verdict, slot < 0 ? tape.inputs()[~slot]->verdict : by_slot[slot]);
    }
    if (!node.fragment->checks.empty()) verdict = checks->add_verdict(verdict, nullptr);
    for (const hlo::Check& check : node.fragment->checks) {
      checks->pending_.push_back({verdict, node.op, {node.fragment, &check}});
    }
    std::fill_n(by_slot.begin() + node.first_result, node.fragment->results.size(), verdict);
  }
  for (const Tape::Output& output : tape.outputs())
    tape.result(output).verdict = by_slot[output.slot];
  return checks;
}

VerdictPtr Checks::merge(const VerdictPtr& a, const VerdictPtr& b) {
  const auto covers = [](const VerdictPtr& one, const VerdictPtr& other) {
    return one == other || one->parents[0] == other || one->parents[1] == other;
  };
  if (!in_doubt(b)) return a;
  if (!a || covers(b, a)) return b;
  return covers(a, b) ? a : add_verdict(a, b);
}

VerdictPtr Checks::add_verdict(VerdictPtr a, VerdictPtr b) {
  return verdicts_.emplace_back(
      std::make_shared<Verdict>(Verdict{.parents = {std::move(a), std::move(b)}}));
}

void Checks::fetch(pjrt::Buffer status) {
  status_ = std::move(status);
  results_.assign(pending_.size(), hlo::kPassed);
  fetched_ = status_.download({i64, {std::ssize(results_)}}, results_.data());
}

std::vector<FailurePtr> Checks::settle() {
  std::vector<FailurePtr> failures;
  for (size_t i = 0; i < results_.size(); ++i) {
    if (results_[i] == hlo::kPassed) continue;
    const Pending& pending = pending_[i];
    failures.push_back(
        std::make_shared<Failure>(describe(*pending.op, *pending.check, results_[i])));
    pending.verdict->failures.push_back(failures.back());
  }
  for (const VerdictPtr& verdict : verdicts_) {
    // Inherited failures go first: they are the cause of the later ones.
    std::vector<FailurePtr> all;
    for (const Verdict* source :
         {verdict->parents[0].get(), verdict->parents[1].get(), verdict.get()}) {
      if (source == nullptr) continue;
      for (const FailurePtr& failure : source->failures) {
        if (all.size() < kMostFailuresPerValue && std::ranges::find(all, failure) == all.end())
          all.push_back(failure);
      }
    }
    *verdict = {.settled = true, .failures = std::move(all)};
  }
  return failures;
}

void raise_failures(const VerdictPtr& verdict) {
  if (!verdict || verdict->failures.empty()) return;
  for (const FailurePtr& failure : verdict->failures) failure->reported = true;
  throw Error(verdict->failures[0]->error);
}

}  // namespace systole::graph

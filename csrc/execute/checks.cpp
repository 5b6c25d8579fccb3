#include "execute/checks.h"

#include <algorithm>

#include "trace/relay.h"

namespace systole::execute {
namespace {

bool in_doubt(const ErrorStatePtr& errors) { return errors && !errors->passed(); }

Error describe(const Op& op, const hlo::Check& check, int64_t detail) {
  std::string message = check.message;
  if (const size_t at = message.find("{}"); at != std::string::npos)
    message.replace(at, 2, std::to_string(detail));
  return {check.kind, concat(message, " (in ", op.name, " on tpu)")};
}

}  // namespace

std::unique_ptr<Checks> Checks::trace(const Tape& tape) {
  const auto doubted = [](const ArrayPtr& input) { return in_doubt(input->errors); };
  if (!tape.has_checks() && std::ranges::none_of(tape.inputs(), doubted)) return nullptr;

  auto checks = std::make_unique<Checks>();
  std::vector<ErrorStatePtr> by_slot(tape.slot_count());
  for (const Node& node : tape.nodes()) {
    const std::span<const Slot> operands = tape.operands(node);
    const auto errors_of = [&](Slot slot) -> const ErrorStatePtr& {
      return slot < 0 ? tape.inputs()[~slot]->errors : by_slot[slot];
    };
    ErrorStatePtr errors;
    if (!node.view) {
      for (Slot slot : operands.first(ignores_operand(tape, node) ? 0 : operands.size()))
        errors = checks->merge(errors, errors_of(slot));
    } else if (const ErrorStatePtr& array = errors_of(operands[0]); node.view.is_written) {
      const ErrorStatePtr& value = errors_of(operands[1]);
      if (in_doubt(array) || in_doubt(value)) errors = checks->add_state(array, value, node.view);
    } else if (in_doubt(array)) {
      errors = array->is_partial() ? checks->add_state(array, nullptr, node.view) : array;
    }
    if (!node.fragment->checks.empty()) {
      errors = checks->add_state(errors, nullptr);
      errors->awaits_checks = true;
    }
    for (const hlo::Check& check : node.fragment->checks) {
      checks->pending_.push_back({errors, node.op, node.thread, {node.fragment, &check}});
    }
    std::fill_n(by_slot.begin() + node.first_result, node.fragment->results.size(), errors);
  }
  for (const Tape::Output& output : tape.outputs())
    tape.result(output)->errors = by_slot[output.slot];
  return checks;
}

ErrorStatePtr Checks::merge(const ErrorStatePtr& a, const ErrorStatePtr& b) {
  const auto covers = [](const ErrorStatePtr& one, const ErrorStatePtr& other) {
    return one == other || (!one->view && (one->parents[0] == other || one->parents[1] == other));
  };
  if (!in_doubt(b)) return a;
  // Through any op but a view, a failure in a part of an operand spoils all of the result.
  if (!b->is_partial() && (!a || covers(b, a))) return b;
  return a && covers(a, b) ? a : add_state(a, b);
}

ErrorStatePtr Checks::add_state(ErrorStatePtr a, ErrorStatePtr b, ViewSpan view) {
  return states_.emplace_back(std::make_shared<ErrorState>(
      ErrorState{.parents = {std::move(a), std::move(b)}, .view = std::move(view)}));
}

Status::Status(pjrt::BufferPtr buffer, const Tape& tape) : buffer(std::move(buffer)) {
  for (const Node& node : tape.nodes())
    results.insert(results.end(), node.fragment->checks.size(), hlo::kPassed);
  try {
    fetched = this->buffer->download({i64, {std::ssize(results)}}, results.data()).follow();
  } catch (const Error& error) {
    fetched = pjrt::failed(error);
  }
}

void Checks::settle(const Status* status, const ErrorStatePtr& of_launch, FailureLog& log) {
  // A check whose result never came has not passed.
  FailurePtr lost = of_launch ? of_launch->failures[0] : nullptr;
  if (!lost && status != nullptr && status->fetched->error) {
    const Error& error = *status->fetched->error;
    lost = log.add(
        {error.kind(), concat(error.what(), " (on tpu, in the copy of a program's checks)")},
        pending_[0].thread);
  }
  for (size_t i = 0; i < pending_.size(); ++i) {
    const Pending& pending = pending_[i];
    const int64_t result = status != nullptr ? status->results[i] : hlo::kPassed;
    if (!lost && result == hlo::kPassed) continue;
    pending.errors->failures.push_back(
        lost ? lost
        : is_relay(*pending.check)
            ? log.receive(static_cast<FailureCode>(result), pending.op->name, pending.thread)
            : log.add(describe(*pending.op, *pending.check, result), pending.thread));
  }
  for (const ErrorStatePtr& errors : states_) {
    errors->settle();
    spoiled_any_ = spoiled_any_ || errors->failed();
  }
}

}  // namespace systole::execute

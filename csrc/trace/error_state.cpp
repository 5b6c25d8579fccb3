#include "trace/error_state.h"

#include <algorithm>

namespace systole::trace {
namespace {

constexpr size_t kMostFailuresPerValue = 64;

// Returns the failure's place. Past the limit, the last one stands for the rest.
size_t add(Failures& failures, const FailurePtr& failure) {
  const size_t place = std::ranges::find(failures, failure) - failures.begin();
  if (place == kMostFailuresPerValue) return place - 1;
  if (place == failures.size()) failures.push_back(failure);
  return place;
}

ErrorState after_write(const ErrorState* array, const ErrorState* value, const ViewSpan& view) {
  ErrorState result{.settled = true};
  const auto spoil = [&](const FailurePtr& failure, const ByteRanges& bytes) {
    if (bytes.empty()) return;
    const size_t place = add(result.failures, failure);
    result.spoiled.resize(result.failures.size());
    result.spoiled[place].add(bytes);
  };
  if (array != nullptr && array->failed()) {
    const ByteRanges all(0, view.shape->array_bytes), healed = ByteRanges::within(view);
    for (size_t i = 0; i < array->failures.size(); ++i)
      spoil(array->failures[i], (array->is_partial() ? array->spoiled[i] : all).without(healed));
  }
  if (value != nullptr && value->failed()) {
    const ByteRanges written = ByteRanges::covering(view);
    for (const FailurePtr& failure : value->failures) spoil(failure, written);
  }
  return result;
}

}  // namespace

void ErrorState::settle() {
  if (view.is_written) {
    *this = after_write(parents[0].get(), parents[1].get(), view);
    return;
  }
  // Inherited failures go first: they are the cause of the later ones.
  Failures all;
  for (const ErrorStatePtr& parent : parents) {
    if (!parent) continue;
    for (const FailurePtr& failure : parent->failures_in(view)) add(all, failure);
  }
  for (const FailurePtr& failure : failures) add(all, failure);
  *this = {.settled = true, .failures = std::move(all)};
}

Failures ErrorState::failures_in(const ViewSpan& part) const {
  if (!part || spoiled.empty()) return failures;
  const ByteRanges bytes = ByteRanges::covering(part);
  Failures found;
  for (size_t i = 0; i < failures.size(); ++i) {
    if (spoiled[i].overlaps(bytes)) found.push_back(failures[i]);
  }
  return found;
}

ErrorStatePtr failed_with(FailurePtr failure) {
  return std::make_shared<ErrorState>(
      ErrorState{.settled = true, .failures = {std::move(failure)}});
}

void raise_failures(const Failures& failures) {
  if (failures.empty()) return;
  for (const FailurePtr& failure : failures) failure->reported = true;
  throw Error(failures[0]->error);
}

}  // namespace systole::trace

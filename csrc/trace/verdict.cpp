#include "trace/verdict.h"

#include <algorithm>

namespace systole::graph {
namespace {

constexpr size_t kMostFailuresPerValue = 64;

// Returns the failure's place. Past the limit, the last one stands for the rest.
size_t add(Failures& failures, const FailurePtr& failure) {
  const size_t place = std::ranges::find(failures, failure) - failures.begin();
  if (place == kMostFailuresPerValue) return place - 1;
  if (place == failures.size()) failures.push_back(failure);
  return place;
}

Verdict after_write(const Verdict* array, const Verdict* value, const Window& window) {
  Verdict result{.settled = true};
  const auto spoil = [&](const FailurePtr& failure, const ByteRanges& bytes) {
    if (bytes.empty()) return;
    const size_t place = add(result.failures, failure);
    result.spoiled.resize(result.failures.size());
    result.spoiled[place].add(bytes);
  };
  if (array != nullptr && array->failed()) {
    const ByteRanges all(0, window.shape->array_bytes), healed = ByteRanges::within(window);
    for (size_t i = 0; i < array->failures.size(); ++i)
      spoil(array->failures[i], (array->is_partial() ? array->spoiled[i] : all).without(healed));
  }
  if (value != nullptr && value->failed()) {
    const ByteRanges written = ByteRanges::covering(window);
    for (const FailurePtr& failure : value->failures) spoil(failure, written);
  }
  return result;
}

}  // namespace

void Verdict::settle() {
  if (window.is_written) {
    *this = after_write(parents[0].get(), parents[1].get(), window);
    return;
  }
  // Inherited failures go first: they are the cause of the later ones.
  Failures all;
  for (const VerdictPtr& parent : parents) {
    if (!parent) continue;
    for (const FailurePtr& failure : parent->failures_in(window)) add(all, failure);
  }
  for (const FailurePtr& failure : failures) add(all, failure);
  *this = {.settled = true, .failures = std::move(all)};
}

Failures Verdict::failures_in(const Window& part) const {
  if (!part || spoiled.empty()) return failures;
  const ByteRanges bytes = ByteRanges::covering(part);
  Failures found;
  for (size_t i = 0; i < failures.size(); ++i) {
    if (spoiled[i].overlaps(bytes)) found.push_back(failures[i]);
  }
  return found;
}

VerdictPtr failed_with(FailurePtr failure) {
  return std::make_shared<Verdict>(Verdict{.settled = true, .failures = {std::move(failure)}});
}

void raise_failures(const Failures& failures) {
  if (failures.empty()) return;
  for (const FailurePtr& failure : failures) failure->reported = true;
  throw Error(failures[0]->error);
}

}  // namespace systole::graph

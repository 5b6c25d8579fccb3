#include "dynamic/bound_choice.h"

#include <algorithm>
#include <cmath>

#include "dynamic/thresholds.h"

namespace systole::dynamic {

// Calls back with each varying dimension of a result, and the highest bound that it has had.
template <class Visit>
void BoundChoice::for_each_result_size(const Visit& visit) {
  Dims& highest = family_.history.highest;
  size_t position = 0;
  for (size_t i = 0; i < tape_.nodes().size(); ++i) {
    const padding::Variation* variation = family_.variation(i);
    for (const hlo::TypePtr& type : tape_.nodes()[i].fragment->results) {
      highest.resize(std::max(highest.size(), position + type->dims.size()));
      for (int64_t size : type->dims) {
        if (variation != nullptr && size > 0 && variation->sizes.contains(size))
          visit(size, highest[position]);
        ++position;
      }
    }
  }
}

BoundChoice::BoundChoice(const Tape& tape, Family& family, const std::vector<SizeMark>& marks)
    : tape_(tape), family_(family), fixed_bytes_(kFreeBytes) {
  Family::History& history = family.history;
  std::set<const padding::Variation*> seen;
  for (size_t i = 0; i < tape.nodes().size(); ++i) {
    const padding::Variation* variation = family.variation(i);
    if (variation == nullptr) continue;
    varying_bytes_ += static_cast<double>(variation->bytes);
    if (seen.insert(variation).second) bounds_.add(variation->sizes, variation->products);
  }
  for (const ArrayPtr& input : tape.inputs()) {
    const Dims& dims = input->type->dims;
    if (std::ranges::none_of(dims, [&](int64_t size) { return bounds_.has(size); }))
      fixed_bytes_ += static_cast<double>(input->type->bytes());
    if (input->layout)
      bounds_.follow(*input->layout, history.copying_runs >= kRunsToAdapt && input->launch);
  }
  for (const SizeMark& mark : marks) {
    if (mark.bound == 0) continue;
    bounds_.prefer(mark.size, mark.bound, true);
    has_given_ = true;
  }
  if (const std::vector<Dims> groups = bounds_.groups(); groups.size() > history.least_for_groups) {
    history.least = least_bound(groups);
    history.least_for_groups = groups.size();
  }
  if (!history.highest.empty())
    for_each_result_size([&](int64_t size, int64_t highest) { bounds_.prefer(size, highest); });
  choose();
}

// Padding is cheap for as long as it adds less work than reading the weights does.
int64_t BoundChoice::least_bound(const std::vector<Dims>& groups) const {
  const double room = std::pow(fixed_bytes_ / std::max(varying_bytes_, 1.0),
                               1 / static_cast<double>(groups.size()));
  const double least = room * static_cast<double>(groups[0].back());
  return padding::bound_below(
      static_cast<int64_t>(std::min<double>(least, padding::Bounds::kCoarse)));
}

bool BoundChoice::tighten() {
  int64_t& least = family_.history.least;
  if (least <= padding::bound_from(0)) return false;
  least = padding::bound_below(least - 1);
  choose();
  return true;
}

void BoundChoice::choose() {
  Family::History& history = family_.history;
  for (const ArrayPtr& input : tape_.inputs()) {
    const Dims& dims = input->type->dims;
    if (dims.size() > 1 && dims.back() >= kLeastShortRow && dims.back() <= kMostShortRow &&
        history.least < kShortRowBound)
      bounds_.prefer(dims.back(), kShortRowBound);
  }
  const Dims chosen = bounds_.choose(history.least);
  if (history.highest.empty()) {
    if (chosen.size() < kLeastIndependentSizes) return;
    std::set<Dims>& combinations = history.combinations[chosen.back()];
    combinations.insert(chosen);
    if (combinations.size() <= kMostCombinations) return;
  }
  // Sizes that vary independently, such as the loads of a mixture's experts, would need a program
  // for each combination of bounds. So from here on each keeps the highest bound that it has had.
  for_each_result_size([&](int64_t size, int64_t& highest) {
    if (const padding::Axis axis = bounds_.axis(size); axis.size() == 1)
      highest = std::max(highest, axis[0].bound);
  });
}

}  // namespace systole::dynamic

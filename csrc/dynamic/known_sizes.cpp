#include "dynamic/known_sizes.h"

#include <algorithm>
#include <ranges>

#include "dynamic/thresholds.h"

namespace systole::dynamic {
namespace {

bool is_new_upload(const Array& array) { return !array.is_computed && !array.tensor; }

// The parts of a list are all of one kind, wherever it stands.
bool is_list(const Node& node) { return node.op->name == "aten::cat"; }

Dims kind_of_upload(const Tape& tape, Slot input, int64_t first_user) {
  const Type& type = *tape.inputs()[~input]->type;
  const Node& user = tape.nodes()[first_user];
  Dims kind{static_cast<int64_t>(type.dtype), std::ssize(type.dims)};
  if (is_list(user)) return kind;
  const std::span operands = tape.operands(user);
  kind.push_back(std::ranges::find(operands, input) - operands.begin());
  // A view does not tell what it is for, but the op that follows does.
  for (const Node& node : tape.nodes() | std::views::drop(first_user)) {
    kind.push_back(static_cast<int64_t>(node.op->hash));
    if (!node.view) break;
  }
  return kind;
}

}  // namespace

void KnownSizes::Dimension::observe(std::set<int64_t> sizes, int64_t tape) {
  repeats = sizes == last ? repeats + 1 : 0;
  if (ever.empty() || repeats >= kRunsToConfirm || tape - last_tape > kRecentTapes)
    *this = {.always = sizes};
  if (!varies() && !std::ranges::includes(ever, sizes)) {
    ++tapes_with_new_sizes;
    ever.insert(sizes.begin(), sizes.end());
  }
  std::erase_if(always, [&](int64_t size) { return !sizes.contains(size); });
  peak = std::max(peak, *sizes.rbegin());
  last = std::move(sizes);
  last_tape = tape;
}

bool KnownSizes::Dimension::varies() const { return tapes_with_new_sizes >= kLeastNewSizes; }

Clues KnownSizes::observe(const Tape& tape, const std::vector<Place>& input_places) {
  ++tapes_;
  std::map<Dims, Dims> inputs_by_kind;
  const auto may_be_new_weight = [&](int64_t i) {
    const Array& input = *tape.inputs()[i];
    return is_new_upload(input) && is_inexact(input.type->dtype) &&
           !is_list(tape.nodes()[input_places[i].node]);
  };
  // A model's weights are new uploads too, of all sizes, the first time that it runs.
  const bool has_weights =
      std::ranges::count_if(range(std::ssize(input_places)), may_be_new_weight) >= kLeastWeights;
  for (Slot i = 0; i < std::ssize(input_places); ++i) {
    if (is_new_upload(*tape.inputs()[i]) && !(has_weights && may_be_new_weight(i)))
      inputs_by_kind[kind_of_upload(tape, ~i, input_places[i].node)].push_back(i);
  }
  if (uploads_.size() >= kMostEntries) uploads_.clear();
  Clues clues;
  for (const auto& [kind, inputs] : inputs_by_kind) {
    const auto dims_of = [&](int64_t input) -> const Dims& {
      return tape.inputs()[input]->type->dims;
    };
    std::vector<Dimension>& known = uploads_[kind];
    known.resize(dims_of(inputs[0]).size());
    for (size_t dim = 0; dim < known.size(); ++dim) {
      std::set<int64_t> sizes;
      for (int64_t input : inputs) sizes.insert(dims_of(input)[dim]);
      known[dim].observe(std::move(sizes), tapes_);
    }
    for (int64_t input : inputs) {
      const Dims& dims = dims_of(input);
      const auto fits = [](const Dimension& dim, int64_t size) {
        return dim.varies() || dim.always.contains(size);
      };
      if (!std::ranges::equal(known, dims, fits)) continue;
      for (int64_t dim = 0, outer = 1; dim < std::ssize(dims); outer *= dims[dim++]) {
        if (known[dim].always.contains(dims[dim])) continue;
        clues.push_back({input_places[input] + dim, dims[dim], outer, known[dim].peak});
      }
    }
  }
  return clues;
}

bool KnownSizes::is_unsettled() const {
  return last_change_ && tapes_ - *last_change_ <= kRecentTapes;
}

void KnownSizes::note_weight(const Type& type) {
  if (weights_.size() >= kMostEntries) weights_.clear();
  weights_.insert(type.dims);
}

bool KnownSizes::may_be_weight(const Array& array) const {
  return !array.layout && !is_new_upload(array) && weights_.contains(array.type->dims);
}

}  // namespace systole::dynamic

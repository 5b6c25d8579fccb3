#include "dynamic/known_sizes.h"

#include <algorithm>
#include <ranges>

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
    *this = {.least_new_sizes = least_new_sizes, .always = sizes};
  if (!varies() && !std::ranges::includes(ever, sizes)) {
    ++tapes_with_new_sizes;
    ever.insert(sizes.begin(), sizes.end());
  }
  std::erase_if(always, [&](int64_t size) { return !sizes.contains(size); });
  peak = std::max(peak, *sizes.rbegin());
  last = std::move(sizes);
  last_tape = tape;
}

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

void KnownSizes::observe_made_sizes(const Tape& tape, Clues& clues) {
  std::map<Dims, Clues> by_kind;
  for (int64_t i = 0; i < std::ssize(tape.nodes()); ++i) {
    const Node& node = tape.nodes()[i];
    const hlo::Fragment& fragment = *node.fragment;
    const bool is_slice = node.view && !node.view.is_written;
    if (fragment.results.empty() || (!is_slice && fragment.array_count > 0)) continue;
    const Dims& dims = fragment.results[0]->dims;
    const Dims whole =
        is_slice ? fragment.function.types[fragment.function.body.parameters[0]].dims : Dims();
    for (int64_t dim = 0, outer = 1; dim < std::ssize(dims); outer *= dims[dim++]) {
      if (dims[dim] < 2 || contains(whole, dims[dim])) continue;
      by_kind[{static_cast<int64_t>(fragment.skeleton->structure), dim}].push_back(
          {result_place(tape, i, 0) + dim, dims[dim], outer, 0});
    }
  }
  if (made_.size() >= kMostEntries) made_.clear();
  for (auto& [kind, all] : by_kind) {
    std::set<int64_t> sizes;
    for (const Clue& clue : all) sizes.insert(clue.size);
    Dimension& known = made_.try_emplace(kind, kLeastNewMadeSizes).first->second;
    known.observe(std::move(sizes), tapes_);
    for (Clue& clue : all) {
      clue.bound = known.peak;
      if (known.varies() && !known.always.contains(clue.size)) clues.push_back(clue);
    }
  }
}

bool KnownSizes::is_unsettled() const {
  return last_change_ && tapes_ - *last_change_ <= kRecentTapes;
}

bool KnownSizes::note_guessed_start() {
  guessed_starts_.push_back(tapes_);
  while (tapes_ - guessed_starts_.front() > kRecentTapes) guessed_starts_.pop_front();
  return std::ssize(guessed_starts_) >= kLeastIrregularStarts;
}

void KnownSizes::note_weight(const Type& type) {
  if (weights_.size() >= kMostEntries) weights_.clear();
  weights_.insert(type.dims);
}

bool KnownSizes::may_be_weight(const Array& array) const {
  return !array.layout && !is_new_upload(array) && weights_.contains(array.type->dims);
}

}  // namespace systole::dynamic

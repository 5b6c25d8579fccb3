#include "graph/bounder.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace systole::graph {
namespace {

using padding::Bounds;
using padding::LayoutPtr;

// Moving this much takes about as long as launching a few programs.
constexpr double kFreeBytes = 8 << 20;
// Less than this may pass through the host at every step.
constexpr int64_t kLargeCopy = 256 << 10;
// More sets of bounds than this under one largest show that the sizes vary independently.
constexpr size_t kMostCombinations = 4;

// Which nodes run now. The others stay on the open tape.
std::vector<bool> closed_nodes(const Tape& tape, const Division* division) {
  std::vector<bool> closed(tape.nodes().size(), true);
  if (division != nullptr && division->unfinished) {
    for (int64_t node : division->parts.back()) closed[node] = false;
  }
  return closed;
}

// The user's marks, and the bounds that came down from them.
std::vector<Mark> marks_of(const Tape& tape, std::vector<Mark> marks, bool with_automatic) {
  for (const ArrayPtr& input : tape.inputs()) {
    marks.insert(marks.end(), input->marks.begin(), input->marks.end());
    if (!input->layout) continue;
    int64_t outer = 1;
    for (const padding::Factor& factor : padding::flattened(input->layout->axes)) {
      if (factor.varies && (factor.given || with_automatic))
        marks.push_back({factor.size, factor.given ? factor.bound : 0, outer});
      outer *= factor.size;
    }
  }
  return marks;
}

// What probably varies along with the marked sizes: their neighbours, alone and times the batch.
std::set<int64_t> likely_to_vary(const Tape& tape, const std::vector<Mark>& marks) {
  std::set<int64_t> sizes;
  for (const Mark& mark : marks) {
    for (int64_t size : {mark.size - 1, mark.size, mark.size + 1})
      sizes.insert({size, size * mark.outer});
  }
  for (const ArrayPtr& input : tape.inputs()) {
    for (size_t dim = 0; dim < input->type->dims.size(); ++dim) {
      if (!input->layout || !padding::varies(input->layout->axes[dim]))
        sizes.erase(input->type->dims[dim]);
    }
  }
  for (const Mark& mark : marks) sizes.insert(mark.size);
  std::erase_if(sizes, [](int64_t size) { return size < 2; });
  return sizes;
}

// Pads one tape of a family.
class Attempt {
 public:
  Attempt(Tape& tape, Family& family)
      : tape_(tape), family_(family), closed_(closed_nodes(tape, family.division().get())) {}

  // Returns false, with nothing changed, if the padding would not fit.
  bool pad(const std::vector<Mark>& marks, int64_t spare_bytes) {
    choose_bounds(marks);
    std::unordered_map<const padding::Variation*, std::shared_ptr<const padding::Padded>> known;
    replacements_.resize(closed_.size());
    for (size_t i = 0; i < closed_.size(); ++i) {
      const padding::Variation* variation = family_.variation(i);
      if (variation == nullptr || !closed_[i]) continue;
      const hlo::Fragment& fragment = *tape_.nodes()[i].fragment;
      auto& padded = fragment.checks.empty() ? known[variation] : replacements_[i];
      if (!padded) padded = padding::padded(fragment, *variation, bounds_, bound_settings.poison);
      replacements_[i] = padded;
    }
    return extra_bytes() <= spare_bytes;
  }

  Arrangement finish() {
    Arrangement arrangement{isolating_refusals(), std::move(replacements_)};
    int64_t copied = 0;
    for (size_t i = 0; i < closed_.size(); ++i) {
      const Node& node = tape_.nodes()[i];
      const padding::Padded* padded = arrangement.replacements[i].get();
      for (size_t k = 0; Slot slot : tape_.operands(node)) {
        const LayoutPtr layout = padded != nullptr ? padded->arrays[k++] : nullptr;
        if (closed_[i] && slot < 0) {
          const ArrayPtr& input = tape_.inputs()[~slot];
          const bool moves = lay_out(input, layout, arrangement.moves);
          if (moves && input->launch > 0) copied += input->type->bytes();
        }
        // What stays open sees its operands at their true sizes, like any later op.
        if (!closed_[i]) tape_.array(slot);
      }
    }
    for (size_t i = 0; i < closed_.size(); ++i) {
      if (!arrangement.replacements[i]) continue;
      Slot slot = tape_.nodes()[i].first_result;
      for (const LayoutPtr& layout : arrangement.replacements[i]->results) {
        if (Array* array = tape_.handle(slot++)) array->layout = array->held = layout;
      }
    }
    int& runs = family_.habits.copying_runs;
    if (runs < 2) runs = copied >= kLargeCopy ? runs + 1 : 0;
    return arrangement;
  }

  // Returns whether the array has to move.
  static bool lay_out(const ArrayPtr& array, const LayoutPtr& layout, std::vector<Move>& moves) {
    if (padding::are_alike(*array->type, array->layout, layout)) return false;
    array->layout = layout;
    moves.push_back({array, layout});
    return true;
  }

 private:
  void choose_bounds(const std::vector<Mark>& marks) {
    Family::Habits& habits = family_.habits;
    std::set<const padding::Variation*> seen;
    int64_t varying_bytes = 0;
    for (size_t i = 0; i < closed_.size(); ++i) {
      const padding::Variation* variation = family_.variation(i);
      if (variation == nullptr) continue;
      varying_bytes += variation->bytes;
      if (seen.insert(variation).second) bounds_.add(variation->sizes, variation->products);
    }
    for (const ArrayPtr& input : tape_.inputs()) {
      if (input->layout)
        bounds_.follow(*input->layout, habits.copying_runs >= 2 && input->launch > 0);
    }
    for (const Mark& mark : marks) {
      if (mark.bound > 0) bounds_.prefer(mark.size, mark.bound, true);
    }
    const std::vector<Dims> groups = bounds_.groups();
    if (groups.size() > habits.least_for_groups) {
      habits.least = least_bound(groups, varying_bytes);
      habits.least_for_groups = groups.size();
    }
    for (const ArrayPtr& input : tape_.inputs()) {
      // A TPU pads a matrix's last dimension further than this anyway.
      const Dims& dims = input->type->dims;
      if (dims.size() > 1 && dims.back() > 16 && dims.back() <= 32 && habits.least < 48)
        bounds_.prefer(dims.back(), 48);
    }
    if (!habits.highest.empty()) {
      for_each_result_size([&](int64_t size, int64_t highest) { bounds_.prefer(size, highest); });
    }
    const Dims chosen = bounds_.choose(habits.least);
    if (chosen.size() < 3 && habits.highest.empty()) return;
    // Otherwise each combination of the experts' loads would be a program.
    std::set<Dims>& combinations = habits.combinations[chosen.back()];
    if (habits.highest.empty()) combinations.insert(chosen);
    if (combinations.size() <= kMostCombinations && habits.highest.empty()) return;
    for_each_result_size([&](int64_t size, int64_t& highest) {
      highest = std::max(highest, bounds_.axis(size).size() == 1 ? bounds_.axis(size)[0].bound : 0);
    });
  }

  // Calls back with each varying dimension of a result, and the highest bound that it has had.
  template <class Visit>
  void for_each_result_size(const Visit& visit) {
    Dims& highest = family_.habits.highest;
    size_t position = 0;
    for (size_t i = 0; i < closed_.size(); ++i) {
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

  // Padding is cheap for as long as it adds less work than reading the weights does.
  int64_t least_bound(const std::vector<Dims>& groups, int64_t varying_bytes) const {
    double fixed = kFreeBytes;
    const auto is_varying = [&](int64_t size) { return bounds_.has(size); };
    for (const ArrayPtr& input : tape_.inputs()) {
      if (std::ranges::none_of(input->type->dims, is_varying))
        fixed += static_cast<double>(input->type->bytes());
    }
    const double room = std::pow(fixed / static_cast<double>(std::max<int64_t>(varying_bytes, 1)),
                                 1 / static_cast<double>(groups.size()));
    const double least = room * static_cast<double>(groups[0].back());
    return padding::bound_below(static_cast<int64_t>(std::min<double>(least, Bounds::kCoarse)));
  }

  // Of the arrays that last, and of the largest that does not.
  int64_t extra_bytes() const {
    int64_t lasting = 0, passing = 0;
    std::vector<bool> counted(tape_.inputs().size());
    for (size_t i = 0; i < closed_.size(); ++i) {
      if (!replacements_[i]) continue;
      const Node& node = tape_.nodes()[i];
      for (size_t k = 0; Slot slot : tape_.operands(node)) {
        const LayoutPtr& layout = replacements_[i]->arrays[k++];
        if (!layout || slot >= 0 || counted[~slot]) continue;
        counted[~slot] = true;
        lasting += layout->stored.bytes() - tape_.inputs()[~slot]->type->bytes();
      }
      for (Slot k = 0; const LayoutPtr& layout : replacements_[i]->results) {
        if (layout && tape_.is_wanted(node.first_result + k)) {
          lasting += layout->stored.bytes() - node.fragment->results[k]->bytes();
        } else if (layout) {
          passing = std::max(passing, layout->stored.bytes());
        }
        ++k;
      }
    }
    return lasting + passing;
  }

  // A node that runs at its exact size compiles again and again, so it does so alone.
  std::shared_ptr<const Division> isolating_refusals() const {
    const auto is_refused = [&](int64_t node) {
      return replacements_[node] && replacements_[node]->fragment->sizing == hlo::Sizing::refused;
    };
    const Dims all = range(std::ssize(closed_));
    const Division whole{{all}};
    const Division& division = family_.division() ? *family_.division() : whole;
    if (family_.division() && std::ranges::none_of(all, is_refused)) return family_.division();
    auto finer = std::make_shared<Division>(Division{{}, division.unfinished});
    for (const Tape::Part& part : division.parts) {
      bool starts = true;
      for (int64_t node : part) {
        if (starts || is_refused(node)) finer->parts.emplace_back();
        finer->parts.back().push_back(node);
        starts = is_refused(node);
      }
    }
    return finer;
  }

  Tape& tape_;
  Family& family_;
  const std::vector<bool> closed_;
  Bounds bounds_;
  Tape::Replacements replacements_;
};

Arrangement at_exact_size(const Tape& tape, std::shared_ptr<const Division> division) {
  Arrangement arrangement{std::move(division)};
  const auto is_padded = [](const ArrayPtr& input) { return input->layout != nullptr; };
  if (std::ranges::none_of(tape.inputs(), is_padded)) return arrangement;
  const std::vector<bool> closed = closed_nodes(tape, arrangement.division.get());
  for (size_t i = 0; i < closed.size(); ++i) {
    for (Slot slot : tape.operands(tape.nodes()[i])) {
      if (closed[i] && slot < 0) Attempt::lay_out(tape.inputs()[~slot], nullptr, arrangement.moves);
    }
  }
  return arrangement;
}

}  // namespace

void Bounder::mark(Array& array, const Mark& mark) {
  if (!array.buffer && !array.verdict) marks_.push_back(mark);
  std::erase_if(array.marks, [&](const Mark& old) { return old.size == mark.size; });
  array.marks.push_back(mark);
}

Arrangement Bounder::arrange(Tape& tape, Cut cut, int64_t spare_bytes) {
  std::vector<Mark> marks = std::exchange(marks_, {});
  if (cut == Cut::op || tape.meeting() || !bound_settings.enabled.load(std::memory_order_relaxed))
    return at_exact_size(tape, division_of(tape, cut));

  // These two cuts divide a tape in their own ways.
  const Cut kind = cut == Cut::full || cut == Cut::backward ? cut : Cut::read;
  const std::array key{static_cast<int64_t>(structure_of(tape)), static_cast<int64_t>(kind)};
  const auto entry = families_->get(
      key, [] { return std::make_shared<std::unique_ptr<Family>>(std::make_unique<Family>()); });
  Family& family = **entry;
  const bool is_new_size = family.observe(tape, kind);
  const bool has_padding = std::ranges::any_of(tape.inputs(), [](const ArrayPtr& input) {
    return input->layout && input->layout->stored != *input->type;
  });
  // Once may be the end of what varied. After that, unpadding would cost a copy at every step.
  int& padded_runs = family.habits.padded_runs;
  padded_runs = has_padding ? std::min(padded_runs + 1, 2) : 0;
  marks = marks_of(tape, std::move(marks), padded_runs > 1);

  if (is_new_size || !marks.empty() || (family.varies() && has_padding)) {
    if (!family.varies()) family.assume(tape, likely_to_vary(tape, marks));
    Attempt attempt(tape, family);
    try {
      if (attempt.pad(marks, spare_bytes)) return attempt.finish();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): too large to pad, so it runs exact.
    }
  }
  return at_exact_size(tape, division_of(tape, cut));
}

}  // namespace systole::graph

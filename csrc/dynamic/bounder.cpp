#include "dynamic/bounder.h"

#include <algorithm>

#include "base/invariant.h"
#include "dynamic/bound_choice.h"
#include "dynamic/clues.h"
#include "dynamic/known_sizes.h"
#include "dynamic/list_lengths.h"
#include "dynamic/thresholds.h"
#include "hlo/products.h"

namespace systole::dynamic {
namespace {

using padding::LayoutPtr;

// Which nodes run now. The others stay on the open tape.
std::vector<bool> closed_nodes(const Tape& tape, const Division* division) {
  std::vector<bool> closed(tape.nodes().size(), true);
  if (division != nullptr && division->unfinished) {
    for (int64_t node : division->parts.back()) closed[node] = false;
  }
  return closed;
}

// Pads one tape of a family.
class TapePadder {
 public:
  TapePadder(Tape& tape, Family& family, Memos& memos)
      : tape_(tape),
        family_(family),
        memos_(memos),
        closed_(closed_nodes(tape, family.division().get())) {}

  // Returns false, with the tape unchanged, if the padding would not fit or would cost too much.
  bool pad(BoundChoice& choice, int64_t spare_bytes) {
    // An array with several dimensions that vary multiplies their padding.
    while (true) {
      const double work = replace_nodes(choice);
      const Growth grown = growth();
      // Reshapes and transposes count as no work, but the arrays that they take and give are
      // stored.
      const double bytes = std::max(
          work, static_cast<double>(grown.lasting) - kMostWaste * static_cast<double>(grown.exact));
      const bool fits = grown.lasting + grown.passing <= spare_bytes;
      if ((fits && !choice.is_loose(bytes)) || !choice.tighten()) {
        if (!fits || choice.is_wasteful(bytes)) return false;
        check_agreement();
        choice.commit();
        return true;
      }
    }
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
          const bool is_repadded = lay_out(input, layout, arrangement.repaddings);
          if (is_repadded && input->is_computed) copied += input->type->bytes();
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
    int& runs = family_.history.copying_runs;
    if (runs < kRunsToAdapt) runs = copied >= kLargeCopyBytes ? runs + 1 : 0;
    return arrangement;
  }

  // Returns whether the array needs other padding than it has.
  static bool lay_out(const ArrayPtr& array, const LayoutPtr& layout,
                      std::vector<Repadding>& repaddings) {
    if (padding::are_alike(*array->type, array->layout, layout)) return false;
    repaddings.push_back({array, std::exchange(array->layout, layout), layout});
    return true;
  }

 private:
  struct Growth {
    // The bytes of the padded arrays that last, before padding, and what padding adds to them.
    int64_t exact = 0, lasting = 0;
    // Of the largest array that does not last.
    int64_t passing = 0;
  };

  // Returns the bytes of the padded work.
  double replace_nodes(const BoundChoice& choice) {
    const VaryingSizes& sizes = family_.sizes();
    Tape::Replacements by_kind(sizes.kinds().size());
    replacements_.assign(closed_.size(), nullptr);
    double bytes = 0;
    for (int64_t i = 0; i < std::ssize(closed_); ++i) {
      const int64_t index = sizes.kind_of(i);
      if (index == VaryingSizes::kNoKind || !closed_[i]) continue;
      const hlo::Fragment& fragment = *tape_.nodes()[i].fragment;
      // Fragments that vary alike may still differ in what their checks say.
      auto& padded = fragment.checks.empty() ? by_kind[index] : replacements_[i];
      if (!padded) {
        const VaryingSizes::Kind& kind = sizes.kinds()[index];
        padding::Axes axes;
        for (padding::Symbol symbol : kind.symbols) axes.push_back(choice.axis(symbol));
        padded = padding::padded(fragment, *kind.variation, axes, tape_.settings().check_padding,
                                 memos_);
      }
      replacements_[i] = padded;
      bytes += padded->bytes;
    }
    return bytes;
  }

  // All nodes must expect an array in the same layout, or they would compute on its padding.
  void check_agreement() const {
    std::vector<std::optional<const padding::Layout*>> inputs(tape_.inputs().size()),
        results(tape_.slot_count());
    const auto agree = [&](Slot slot, const padding::Layout* layout) {
      auto& known = slot < 0 ? inputs[~slot] : results[slot];
      const padding::Layout* other = known.value_or(layout);
      expect(
          other == layout || (other != nullptr && layout != nullptr && other->axes == layout->axes),
          "an array is padded in two ways");
      known = layout;
    };
    for (size_t i = 0; i < closed_.size(); ++i) {
      if (!closed_[i]) continue;
      const Node& node = tape_.nodes()[i];
      const padding::Padded* padded = replacements_[i].get();
      for (size_t k = 0; Slot slot : tape_.operands(node))
        agree(slot, padded != nullptr ? padded->arrays[k++].get() : nullptr);
      for (Slot k = 0; k < std::ssize(node.fragment->results); ++k)
        agree(node.first_result + k, padded != nullptr ? padded->results[k].get() : nullptr);
    }
  }

  Growth growth() const {
    Growth grown;
    const auto add_lasting = [&](const Type& exact, const Type& stored) {
      grown.exact += exact.bytes();
      grown.lasting += stored.bytes() - exact.bytes();
    };
    std::vector<bool> counted(tape_.inputs().size());
    for (size_t i = 0; i < closed_.size(); ++i) {
      if (!replacements_[i]) continue;
      const Node& node = tape_.nodes()[i];
      for (size_t k = 0; Slot slot : tape_.operands(node)) {
        const LayoutPtr& layout = replacements_[i]->arrays[k++];
        if (!layout || slot >= 0 || counted[~slot]) continue;
        counted[~slot] = true;
        add_lasting(*tape_.inputs()[~slot]->type, layout->stored);
      }
      grown.passing =
          std::max(grown.passing, static_cast<int64_t>(replacements_[i]->largest_bytes));
      for (Slot k = 0; const LayoutPtr& layout : replacements_[i]->results) {
        if (layout && tape_.is_wanted(node.first_result + k)) {
          add_lasting(*node.fragment->results[k], layout->stored);
        } else if (layout) {
          grown.passing = std::max(grown.passing, layout->stored.bytes());
        }
        ++k;
      }
    }
    return grown;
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
  Memos& memos_;
  const std::vector<bool> closed_;
  Tape::Replacements replacements_;
};

Arrangement at_exact_size(const Tape& tape, std::shared_ptr<const Division> division) {
  Arrangement arrangement{std::move(division)};
  const auto is_padded = [](const ArrayPtr& input) { return input->layout != nullptr; };
  if (std::ranges::none_of(tape.inputs(), is_padded)) return arrangement;
  const std::vector<bool> closed = closed_nodes(tape, arrangement.division.get());
  for (size_t i = 0; i < closed.size(); ++i) {
    for (Slot slot : tape.operands(tape.nodes()[i])) {
      if (closed[i] && slot < 0)
        TapePadder::lay_out(tape.inputs()[~slot], nullptr, arrangement.repaddings);
    }
  }
  return arrangement;
}

}  // namespace

struct Bounder::State {
  // It lives at least until the next call.
  Family& family_with(const CacheKey& key, const Tape& tape, Memos& memos) {
    if (const auto found = families.find(key.view()))
      return *static_cast<Family*>(const_cast<void*>(found.get()));
    const auto family = std::make_shared<Family>(memos);
    families.add(key.view(), family,
                 std::max(kLeastFamilyBytes, kFamilyBytesPerNode * std::ssize(tape.nodes())));
    return *family;
  }

  // A loop over a model's weights runs the same ops at many sizes, but no tensor ever changes its
  // own. So each of those sizes has a family to itself.
  Family& family_of(const Tape& tape, Cut cut, Memos& memos) {
    auto key = CacheKey::of(structure_of(tape), cut);
    Family& family = family_with(key, tape, memos);
    bool has_other_weights = false;
    for (size_t i = 0; i < tape.inputs().size(); ++i) {
      const Array& input = *tape.inputs()[i];
      const Type* first = family.first_type(i);
      if (first == nullptr || *first == *input.type || !known.may_be_weight(input)) continue;
      key.add(i, *input.type);
      has_other_weights = true;
    }
    return has_other_weights ? family_with(key, tape, memos) : family;
  }

  // A step of training has all the weights among its inputs, and elsewhere they are those that
  // last.
  void note_weights(const Tape& tape, Cut cut, const Family& family) {
    const bool trains = cut == Cut::forward || cut == Cut::backward || cut == Cut::optimizer;
    if (family.runs() != (trains ? 1 : 2)) return;
    std::vector<const Type*> weights;
    for (size_t i = 0; i < tape.inputs().size(); ++i) {
      const Array& input = *tape.inputs()[i];
      if (!input.layout && (trains || family.is_lasting(i))) weights.push_back(input.type.get());
    }
    if (!trains && std::ssize(weights) < kLeastWeights) return;
    for (const Type* type : weights) known.note_weight(*type);
  }

  Memo families{kFamilyBudgetBytes};
  KnownSizes known;
  ListLengths lists;
  // Whether an array that the open tape has yet to make is marked.
  bool has_marked_results = false;
};

Bounder::Bounder(Memos& memos) : memos_(memos), state_(std::make_unique<State>()) {}

Bounder::~Bounder() = default;

void Bounder::forget() { state_ = std::make_unique<State>(); }

void Bounder::mark(Array& array, const SizeMark& mark) {
  if (array.is_on_open_tape()) state_->has_marked_results = true;
  std::erase_if(array.marks, [&](const SizeMark& old) {
    return old.size == mark.size && old.outer == mark.outer;
  });
  array.marks.push_back(mark);
}

bool Bounder::observe_list(uint64_t kind, int64_t length) {
  return state_->lists.observe(kind, length);
}

Arrangement Bounder::arrange(Tape& tape, Cut cut, int64_t spare_bytes) {
  const bool has_marked_results = std::exchange(state_->has_marked_results, false);
  if (cut != Cut::list) state_->lists.end_tape();
  const auto exact = [&] { return at_exact_size(tape, division_of(tape, cut, memos_)); };
  if (keeps_whole(cut) || tape.is_settled() || !tape.settings().dynamic_shapes) return exact();

  // These cuts divide a tape in their own ways.
  const Cut kind =
      cut == Cut::full || cut == Cut::forward || cut == Cut::backward ? cut : Cut::read;
  KnownSizes& known = state_->known;
  const std::vector<Place> places = input_places(tape);
  Clues clues = known.observe(tape, places);
  Family& family = state_->family_of(tape, kind, memos_);
  const bool is_new_size = family.observe(tape, kind);
  // A loop that fills or loads a model's weights has new sizes too, but no products.
  const auto has_product = [](const Node& node) {
    return hlo::has_product(node.fragment->function);
  };
  if ((family.has_changed() || !clues.empty()) && std::ranges::any_of(tape.nodes(), has_product))
    known.note_change();
  state_->note_weights(tape, cut, family);

  // New code starts from what varies elsewhere. Code that has its exact program keeps it.
  const bool is_open_to_clues = !family.varies() && !family.has_restarted() &&
                                (family.runs() == 1 || family.started_padded());
  if (!is_open_to_clues) clues.clear();
  if (is_open_to_clues && family.runs() == 1) known.observe_made_sizes(tape, clues);
  const bool has_padding = std::ranges::any_of(tape.inputs(), [](const ArrayPtr& input) {
    return input->layout && input->layout->stored != *input->type;
  });
  // A padded input may be left over from a loop that has ended, and is then unpadded once. If such
  // inputs keep coming, that would cost a copy at every step, so the tape takes over their bounds.
  int& padded_runs = family.history.padded_runs;
  // What a guess has padded itself does not count.
  const bool follows_guess = family.started_padded() && family.runs() == 2;
  padded_runs = has_padding ? std::min(follows_guess ? 1 : padded_runs + 1, kRunsToAdapt) : 0;
  if (has_marked_results) add_marks_on_results(tape, clues);
  for (size_t i = 0; i < places.size(); ++i) {
    const Array& input = *tape.inputs()[i];
    add_marks(input, places[i], clues);
    const bool is_telling = padded_runs == kRunsToAdapt ||
                            (is_open_to_clues && known.is_unsettled() && !family.is_lasting(i));
    add_padded_sizes(input, places[i], is_telling, clues);
  }
  if (!is_new_size && clues.empty() && !(family.varies() && has_padding)) return exact();

  if (family.runs() == 1) family.history.is_irregular = known.note_guessed_start();
  try {
    if (!family.varies()) family.assume(tape, clues);
    // What backward takes from forward is far too much to copy even once.
    BoundChoice choice(tape, places, family, clues,
                       cut == Cut::backward || family.history.copying_runs >= kRunsToAdapt);
    TapePadder padder(tape, family, memos_);
    if (padder.pad(choice, spare_bytes)) return padder.finish();
  } catch (const BrokenInvariant& error) {
    Arrangement arrangement = exact();
    // A guess can contradict itself. The rules are at fault only if all that varies was seen to.
    if (!family.has_guesses()) arrangement.bug = internal_error("padding", error.what());
    return arrangement;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): too large to pad, so it runs exact.
  }
  return exact();
}

Arrangement Bounder::arrange_alike(Tape& tape, Cut cut) {
  const auto swap_histories = [&] {
    for (const ArrayPtr& input : tape.inputs()) {
      std::swap(input->layout, input->shared_layout);
      std::swap(input->tensor, input->shared_tensor);
    }
  };
  swap_histories();
  Arrangement arrangement = arrange(tape, cut, /*spare_bytes=*/INT64_MAX);
  swap_histories();
  arrangement.repaddings.clear();
  for (const ArrayPtr& input : tape.inputs())
    TapePadder::lay_out(input, input->shared_layout, arrangement.repaddings);
  for (Slot slot = 0; slot < static_cast<Slot>(tape.slot_count()); ++slot) {
    if (Array* result = tape.handle(slot)) result->shared_layout = result->layout;
  }
  return arrangement;
}

}  // namespace systole::dynamic

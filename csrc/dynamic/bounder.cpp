#include "dynamic/bounder.h"

#include <algorithm>
#include <unordered_map>

#include "base/invariant.h"
#include "dynamic/bound_choice.h"
#include "dynamic/thresholds.h"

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

// The user's marks, and the bounds that came down from them.
std::vector<SizeMark> marks_of(const Tape& tape, std::vector<SizeMark> marks, bool with_automatic) {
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
std::set<int64_t> likely_to_vary(const Tape& tape, const std::vector<SizeMark>& marks) {
  std::set<int64_t> sizes;
  for (const SizeMark& mark : marks) {
    for (int64_t size : {mark.size - 1, mark.size, mark.size + 1})
      sizes.insert({size, size * mark.outer});
  }
  for (const ArrayPtr& input : tape.inputs()) {
    for (size_t dim = 0; dim < input->type->dims.size(); ++dim) {
      if (!input->layout || !padding::varies(input->layout->axes[dim]))
        sizes.erase(input->type->dims[dim]);
    }
  }
  for (const SizeMark& mark : marks) sizes.insert(mark.size);
  std::erase_if(sizes, [](int64_t size) { return size < 2; });
  return sizes;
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
  bool pad(const std::vector<SizeMark>& marks, int64_t spare_bytes) {
    BoundChoice choice(tape_, family_, marks);
    // An array with several dimensions that vary multiplies their padding.
    double bytes = cost_of(choice.bounds());
    while (choice.is_wasteful(bytes, kUsualWaste) && choice.tighten())
      bytes = cost_of(choice.bounds());
    const Growth grown = growth();
    return !choice.is_wasteful(bytes, kMostWaste) && grown.lasting + grown.passing <= spare_bytes;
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
          if (is_repadded && input->launch) copied += input->type->bytes();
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
    array->layout = layout;
    repaddings.push_back({array, layout});
    return true;
  }

 private:
  struct Growth {
    // The bytes of the padded arrays that last, before padding, and what padding adds to them.
    int64_t exact = 0, lasting = 0;
    // Of the largest array that does not last.
    int64_t passing = 0;
  };

  // Reshapes and transposes count as no work, but the arrays that they take and give are stored.
  double cost_of(const padding::Bounds& bounds) {
    const double work = replace_nodes(bounds);
    const Growth grown = growth();
    return std::max(
        work, static_cast<double>(grown.lasting) - kMostWaste * static_cast<double>(grown.exact));
  }

  // Returns the bytes of the padded work.
  double replace_nodes(const padding::Bounds& bounds) {
    std::unordered_map<const padding::Variation*, std::shared_ptr<const padding::Padded>> known;
    replacements_.assign(closed_.size(), nullptr);
    double bytes = 0;
    for (size_t i = 0; i < closed_.size(); ++i) {
      const padding::Variation* variation = family_.variation(i);
      if (variation == nullptr || !closed_[i]) continue;
      const hlo::Fragment& fragment = *tape_.nodes()[i].fragment;
      // Fragments that vary alike may still differ in what their checks say.
      auto& padded = fragment.checks.empty() ? known[variation] : replacements_[i];
      if (!padded)
        padded =
            padding::padded(fragment, *variation, bounds, tape_.settings().check_padding, memos_);
      replacements_[i] = padded;
      bytes += padded->bytes;
    }
    return bytes;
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

Bounder::Bounder(Memos& memos) : memos_(memos), families_(kFamilyBudgetBytes) {}

// It lives at least until the next call.
Family& Bounder::family_of(const Tape& tape, Cut cut) {
  const auto key = CacheKey::of(structure_of(tape), cut);
  if (const auto found = families_.find(key.view()))
    return *static_cast<Family*>(const_cast<void*>(found.get()));
  const auto family = std::make_shared<Family>(memos_);
  families_.add(key.view(), family,
                std::max(kLeastFamilyBytes, kFamilyBytesPerNode * std::ssize(tape.nodes())));
  return *family;
}

void Bounder::mark(Array& array, const SizeMark& mark) {
  if (array.is_pending()) marks_.push_back(mark);
  std::erase_if(array.marks, [&](const SizeMark& old) { return old.size == mark.size; });
  array.marks.push_back(mark);
}

Arrangement Bounder::arrange(Tape& tape, Cut cut, int64_t spare_bytes) {
  std::vector<SizeMark> marks = std::exchange(marks_, {});
  if (cut == Cut::op || tape.rendezvous() || !tape.settings().dynamic_shapes)
    return at_exact_size(tape, division_of(tape, cut, memos_));

  // These two cuts divide a tape in their own ways.
  const Cut kind = cut == Cut::full || cut == Cut::backward ? cut : Cut::read;
  Family& family = family_of(tape, kind);
  const bool is_new_size = family.observe(tape, kind);
  const bool has_padding = std::ranges::any_of(tape.inputs(), [](const ArrayPtr& input) {
    return input->layout && input->layout->stored != *input->type;
  });
  // A padded input may be left over from a loop that has ended, and is then unpadded once. If such
  // inputs keep coming, that would cost a copy at every step, so the tape takes over their bounds.
  int& padded_runs = family.history.padded_runs;
  padded_runs = has_padding ? std::min(padded_runs + 1, kRunsToAdapt) : 0;
  marks = marks_of(tape, std::move(marks), padded_runs == kRunsToAdapt);

  if (is_new_size || !marks.empty() || (family.varies() && has_padding)) {
    if (!family.varies()) family.assume(tape, likely_to_vary(tape, marks));
    TapePadder padder(tape, family, memos_);
    try {
      if (padder.pad(marks, spare_bytes)) return padder.finish();
    } catch (const BrokenInvariant& error) {
      Arrangement exact = at_exact_size(tape, division_of(tape, cut, memos_));
      // What varies may only have been guessed from the user's marks, and a guess can contradict
      // itself. The rules are at fault only if the sizes were really seen to vary.
      if (family.varies()) exact.bug = internal_error("padding", error.what());
      return exact;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): too large to pad, so it runs exact.
    }
  }
  return at_exact_size(tape, division_of(tape, cut, memos_));
}

}  // namespace systole::dynamic

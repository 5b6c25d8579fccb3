#include "dynamic/guess.h"

#include <algorithm>
#include <set>

#include "dynamic/thresholds.h"
#include "dynamic/ties.h"

namespace systole::dynamic {
namespace {

// The sizes that a clue suggests by its value: its neighbours, alone and times the batch.
std::set<int64_t> likely_sizes(const Clues& clues) {
  std::set<int64_t> sizes;
  for (const Clue& clue : clues) {
    if (clue.place && clue.source == Clue::Source::seen_elsewhere && clue.size < kLeastTellingSize)
      continue;
    for (int64_t size : {clue.size - 1, clue.size, clue.size + 1})
      sizes.insert({size, size * clue.outer});
  }
  return sizes;
}

// A clue spreads to the dimensions that are tied to it or follow from it. What is tied to the other
// dimensions of the inputs is fixed, and the rest goes by its value.
class Guesser {
 public:
  Guesser(const Tape& tape, const Clues& clues)
      : tape_(tape), ties_(tape), beliefs_(ties_.count()), sizes_(ties_.count()) {
    for (int64_t node = 0; node < std::ssize(tape.nodes()); ++node) {
      for (int64_t offset : ties_.dimension_offsets(node))
        sizes_[ties_.set_of({node, offset})] = number_at(tape, {node, offset});
    }
    for (const Clue& clue : clues) {
      if (clue.place) believe(ties_.set_of(*clue.place), Belief::varies);
    }
    fix_inputs(clues);
    spread();
    const std::set<int64_t> likely = likely_sizes(clues);
    for (Ties::Set set = 0; set < ties_.count(); ++set) {
      if (likely.contains(sizes_[set])) believe(set, Belief::varies);
    }
    spread();
  }

  Dims varying_offsets(int64_t node) {
    Dims offsets = ties_.dimension_offsets(node);
    std::erase_if(offsets, [&](int64_t offset) { return !varies(ties_.set_of({node, offset})); });
    return offsets;
  }

 private:
  enum class Belief : uint8_t { none, varies, fixed };

  bool varies(Ties::Set set) const { return beliefs_[set] == Belief::varies; }

  // The first belief stays. Returns whether this is it.
  bool believe(Ties::Set set, Belief belief) {
    if (beliefs_[set] != Belief::none || sizes_[set] < 2) return false;
    beliefs_[set] = belief;
    return true;
  }

  void fix_inputs(const Clues& clues) {
    const std::vector<Place> places = input_places(tape_);
    for (size_t i = 0; i < places.size(); ++i) {
      const Type& type = *tape_.inputs()[i]->type;
      const auto is_its_own = [&](const Clue& clue) {
        return clue.place && clue.place->node == places[i].node &&
               clue.place->offset >= places[i].offset &&
               clue.place->offset < places[i].offset + std::ssize(type.dims);
      };
      // Labels and masks are seldom marked along with their tokens.
      const bool may_go_along = !is_inexact(type.dtype) && std::ranges::none_of(clues, is_its_own);
      for (int64_t dim = 0; int64_t size : type.dims) {
        const Ties::Set set = ties_.set_of(places[i] + dim++);
        const auto suggests = [&](const Clue& clue) {
          return clue.size == size && (may_go_along || !clue.place);
        };
        if (std::ranges::none_of(clues, suggests)) believe(set, Belief::fixed);
      }
    }
  }

  void spread() {
    for (bool has_changed = true; std::exchange(has_changed, false);) {
      for (const auto& [from, to] : ties_.consequences)
        has_changed |= varies(from) && believe(to, Belief::varies);
      for (const auto& [whole, factors] : ties_.products) {
        const auto is_fixed = [&](Ties::Set set) { return beliefs_[set] == Belief::fixed; };
        if (std::ranges::any_of(factors, [&](Ties::Set set) { return varies(set); })) {
          has_changed |= believe(whole, Belief::varies);
        } else if (is_fixed(whole) || std::ranges::all_of(factors, is_fixed)) {
          has_changed |= believe(whole, Belief::fixed);
          for (Ties::Set factor : factors) has_changed |= believe(factor, Belief::fixed);
        }
      }
    }
  }

  const Tape& tape_;
  Ties ties_;
  // By set.
  std::vector<Belief> beliefs_;
  Dims sizes_;
};

// The scalars that hold an offset such as that of the last position.
Dims offsets_near_the_end(const Tape& tape, const Node& node, const Dims& varying_offsets) {
  const Dims sizes = pick(node.fragment->skeleton->numbers, varying_offsets);
  Dims slots;
  auto word = tape.words().begin() + node.first_word;
  for (int64_t slot = 0; const hlo::ScalarSlot& scalar : node.fragment->scalars) {
    if (scalar.folding == hlo::Folding::always && *word > 1 &&
        (contains(sizes, *word) || contains(sizes, int64_t{*word} + 1)))
      slots.push_back(slot);
    word += hlo::word_count(scalar.dtype);
    ++slot;
  }
  return slots;
}

}  // namespace

std::vector<padding::VariationPtr> guess_variations(const Tape& tape, const Clues& clues,
                                                    Memos& memos) {
  Guesser guesser(tape, clues);
  std::vector<padding::VariationPtr> variations;
  for (const Node& node : tape.nodes()) {
    const Dims offsets = guesser.varying_offsets(std::ssize(variations));
    variations.push_back(offsets.empty()
                             ? nullptr
                             : padding::guess(*node.fragment, offsets,
                                              offsets_near_the_end(tape, node, offsets), memos));
  }
  return variations;
}

}  // namespace systole::dynamic

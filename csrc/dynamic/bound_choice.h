#pragma once

#include "dynamic/family.h"
#include "dynamic/thresholds.h"

namespace systole::dynamic {

// Weighs fewer programs against less padding, for one tape of a family.
//
// The smallest program that has room for the tape's sizes serves them. The work that closer bounds
// would have saved adds up, and once it equals that of a compile, they get their program. So no
// run of sizes costs much more than twice what the best choice would have. If no program has room,
// the new one is made large enough for all that each size has been.
class BoundChoice {
 public:
  // With `follows_inputs`, it takes over the bounds of padded inputs where that saves work.
  BoundChoice(const Tape& tape, const std::vector<Place>& input_places, Family& family,
              const Clues& clues, bool follows_inputs);

  padding::Axis axis(padding::Symbol symbol) const;
  // Whether padded work of so many bytes is more than these bounds should take, and than any may.
  bool is_loose(double bytes) const;
  bool is_wasteful(double bytes) const { return exceeds(bytes, kMostWaste); }
  // Goes to closer bounds. Returns false if there are none.
  bool tighten();
  // Notes that the tape runs with these bounds.
  void commit();

 private:
  using Symbol = padding::Symbol;
  // Sizes that share a bound. A length and the one after it would otherwise cross a bound at
  // different steps, which costs a program.
  struct Group {
    std::vector<Symbol> symbols;
    int64_t largest = 0, peak = 0;
    // What other code has made room for. More room on top of that would grow from tape to tape.
    int64_t elsewhere = 0;
    // Whether the peak looks like a limit, and whether it is a matrix's short last dimension.
    bool is_capped = true, is_short_row = false;
    // Set if there is no choice, because the user or an input has made it.
    int64_t fixed_bound = 0;
    bool is_given = false;
  };

  void form_groups();
  void read_clues(const Clues& clues);
  void read_inputs(const std::vector<Place>& places);
  void keep_factors_of_inputs(const std::vector<Place>& places);
  void follow_inputs(const std::vector<Place>& places);
  void choose();
  template <class BoundOf>
  Dims bounds_by_group(const BoundOf& bound_of) const;
  int64_t least_bound() const;
  Dims rounded(double headroom) const;
  Dims roomy() const;
  bool has_room(const Dims& bounds) const;
  const Dims* repaying_bounds(const Dims& serving);
  double compile_cost() const;
  int64_t padded_size(const Dims& bounds, Symbol symbol) const;
  padding::Work work_at(const Dims& bounds) const;
  double cost_at(const Dims& bounds) const;
  bool exceeds(double bytes, double times) const;

  const Tape& tape_;
  const VaryingSizes& sizes_;
  BoundHistory& history_;
  std::vector<Group> groups_;
  // By symbol. A product has no group. One that only an input shows to be a product has its axis.
  std::vector<Group*> group_of_;
  std::vector<padding::Extents> factors_;
  padding::Axes inherited_;
  // Likewise, with 0 for a product: the closest bounds, and those that are chosen.
  Dims closest_, chosen_;
  double fixed_bytes_ = kFreeBytes, varying_bytes_ = 0;
  bool has_given_ = false;
};

}  // namespace systole::dynamic

#pragma once

#include "dynamic/place.h"

namespace systole::dynamic {

// The dimensions of one tape, in sets that its instructions keep equal. With x: [32, 32] and
// w: [32, 32], `x @ w` ties the columns of x to the rows of w, and the rows of x to the result's.
class Ties {
 public:
  // A set has the number of one of its members.
  using Set = int64_t;
  // A dimension that a reshape makes from several others, or splits into them.
  struct Product {
    Set whole;
    std::vector<Set> factors;
  };

  explicit Ties(const Tape& tape);

  Set set_of(Place place) { return root(position_of(place)); }
  // All sets are below this.
  int64_t count() const { return std::ssize(parents_); }
  // Of a node's dimensions, among its skeleton's numbers.
  Dims dimension_offsets(int64_t node) const;

  std::vector<Product> products;
  // If the first of a pair varies, so does the second: a part of a concatenation and the whole,
  // say.
  std::vector<std::pair<Set, Set>> consequences;

 private:
  // The positions of a value's dimensions among all the tape's numbers.
  using Positions = Dims;

  int64_t position_of(Place place) const { return firsts_[place.node] + place.offset; }
  Positions positions_of(int64_t node, hlo::Id id) const;
  Set root(int64_t position);
  void tie(int64_t a, int64_t b);
  void tie(const Positions& a, const Positions& b);
  void tie_nodes();
  void tie_instruction(int64_t node, const hlo::Instruction& instruction);
  void tie_alike(int64_t node, const hlo::Instruction& instruction);
  void tie_resized(const Positions& from, const Positions& to, bool is_joined);
  void tie_reshaped(Positions from, Positions to);
  void tie_factors();

  const Tape& tape_;
  // By node, the position of its first number.
  Dims firsts_;
  // By position.
  Dims numbers_, parents_;
};

}  // namespace systole::dynamic

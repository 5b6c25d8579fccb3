#include "dynamic/clues.h"

namespace systole::dynamic {

void add_marks(const Array& array, Place place, Clues& clues) {
  const Dims& dims = array.type->dims;
  for (const SizeMark& mark : array.marks) {
    Clue clue{std::nullopt, mark.size, mark.outer, mark.bound,
              mark.bound != 0 ? Clue::Source::marked_with_bound : Clue::Source::marked};
    // The array need not have the dimension, if a view of it was marked.
    for (int64_t dim = 0, outer = 1; dim < std::ssize(dims); outer *= dims[dim++]) {
      if (dims[dim] == mark.size && outer == mark.outer) clue.place = place + dim;
    }
    clues.push_back(clue);
  }
}

void add_marks_on_results(const Tape& tape, Clues& clues) {
  for (int64_t i = 0; i < std::ssize(tape.nodes()); ++i) {
    const Node& node = tape.nodes()[i];
    for (Slot k = 0; k < std::ssize(node.fragment->results); ++k) {
      if (const Array* array = tape.handle(node.first_result + k))
        add_marks(*array, result_place(tape, i, k), clues);
    }
  }
}

void add_padded_sizes(const Array& array, Place place, bool with_automatic, Clues& clues) {
  if (!array.layout) return;
  int64_t outer = 1;
  for (int64_t dim = 0; const padding::Axis& axis : array.layout->axes) {
    const size_t before = clues.size();
    for (const padding::Factor& factor : axis) {
      if (factor.varies && (factor.given || with_automatic)) {
        clues.push_back(
            {axis.size() == 1 ? std::optional(place + dim) : std::nullopt, factor.size, outer,
             factor.bound,
             factor.given ? Clue::Source::marked_with_bound : Clue::Source::seen_elsewhere});
      }
      outer *= factor.size;
    }
    if (axis.size() > 1 && clues.size() > before)
      clues.push_back({place + dim, padding::size_of(axis), 1, 0});
    ++dim;
  }
}

}  // namespace systole::dynamic

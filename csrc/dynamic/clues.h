#pragma once

#include "dynamic/place.h"

namespace systole::dynamic {

// The user's marks on an array whose first dimension is at `place`.
void add_marks(const Array& array, Place place, Clues& clues);
// Those on the results of a tape.
void add_marks_on_results(const Tape& tape, Clues& clues);
// The bounds that came down to a padded array from a mark, and with `with_automatic`, its others.
void add_padded_sizes(const Array& array, Place place, bool with_automatic, Clues& clues);

}  // namespace systole::dynamic

#include "dynamic/bound_history.h"

namespace systole::dynamic {

void BoundHistory::renumber(const VaryingSizes& sizes) {
  Dims earlier;
  for (const VaryingSizes::Size& size : sizes.all()) earlier.push_back(size.earlier);
  if (programs.empty() || earlier == range(std::ssize(programs[0]))) return;
  wishes.clear();
  wishes_by_octave.clear();
  // No program has room for a size that has only now begun to vary.
  if (contains(earlier, padding::kFixed)) programs.clear();
  for (Dims& bounds : programs) bounds = pick(bounds, earlier);
}

}  // namespace systole::dynamic

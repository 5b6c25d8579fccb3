#include "padding/bounds.h"

#include <algorithm>
#include <bit>

namespace systole::padding {

int64_t bound_from(int64_t size) {
  const auto power = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(size, 2)));
  if (size > 48 && size <= 80) return 80;
  return size > 32 && power != 128 && size <= power / 4 * 3 ? power / 4 * 3 : power;
}

int64_t bound_below(int64_t size) {
  int64_t bound = bound_from(0);
  while (bound_from(bound + 1) <= size) bound = bound_from(bound + 1);
  return bound;
}

}  // namespace systole::padding

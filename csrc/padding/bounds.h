#pragma once

#include <cstdint>

namespace systole::padding {

// The bounds are 2, 4, 8, 16, 32, 48, 80, 128, 192, 256, 384, 512 and so on.
int64_t bound_from(int64_t size);
// The largest that is no greater; at least the first.
int64_t bound_below(int64_t size);

}  // namespace systole::padding

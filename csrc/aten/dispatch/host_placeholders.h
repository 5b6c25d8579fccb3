#pragma once

#include <cstddef>
#include <cstdint>

namespace systole::aten {

// From now on, a floating-point tensor of this size on the CPU has addresses but no memory: the ops
// that would write one are skipped, and it reads as zeros. So a model of any size can be built
// there.
void use_host_placeholders(size_t least_bytes);
// How many ops that has skipped.
int64_t skipped_host_ops();

}  // namespace systole::aten

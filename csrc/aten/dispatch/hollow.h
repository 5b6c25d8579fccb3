#pragma once

#include <cstdint>

namespace systole::aten {

// From now on, a large floating-point tensor on the CPU has addresses but no memory: the ops that
// would write one are skipped, and it reads as zeros. So a model of any size can be built there.
void hollow_out_host();
// How many ops that has skipped.
int64_t skipped_host_ops();

}  // namespace systole::aten

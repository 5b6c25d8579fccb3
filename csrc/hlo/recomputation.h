#pragma once

#include "hlo/ir.h"

namespace systole::hlo {

// Activation checkpointing computes a large product twice, so as not to keep it in between, and
// GELU's gradient does that to its error function. XLA would merge the two. This hides the second
// one's operands behind a barrier, which also waits for the products before it, so that it cannot
// run early either.
Function with_recomputation_kept(const Function& function);

}  // namespace systole::hlo

#pragma once

#include "lowering/core/lowering.h"

namespace systole::lowering {

// It is in no table, since the host may join a list piece by piece (aten/host_ops/lists.cpp).
const Lowering& cat_lowering();

}  // namespace systole::lowering

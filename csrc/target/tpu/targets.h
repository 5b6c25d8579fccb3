#pragma once

#include "lowering/core/context.h"

namespace systole::lowering {

// Fails if the function has an instruction on which the target's compiler would abort.
void require_supported(const Function& function, Target target);

}  // namespace systole::lowering

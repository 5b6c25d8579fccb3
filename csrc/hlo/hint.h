#pragma once

#include "hlo/ir.h"

namespace systole::hlo {

// A new hint, for a constant at namespace scope. `name` must be a literal. An instruction with the
// hint prints under that name, so digests tell it apart, and XLA refuses one that no pass rewrote.
Hint define_hint(std::string_view name);
std::string_view name_of(Hint hint);

}  // namespace systole::hlo

#pragma once

#include "padding/padder.h"

namespace systole::padding {

// A fragment that takes an array of `type` with one padding and returns it with another. Like any
// padded fragment, it is the same for all sizes under those bounds.
Padded relayout(const Type& type, const LayoutPtr& from, const LayoutPtr& to, Memos& memos);

}  // namespace systole::padding

#pragma once

#include "hlo/builder.h"

// What a region that holds a whole computation is made with. Loops are in hlo/reduction.h.
namespace systole::hlo {

// Runs one of the two, by a `pred` scalar. They may use outer values, and return the same types.
Values branch(const Value& condition, const std::function<Values()>& if_true,
              const std::function<Values()>& if_false);

// Appends a copy of the function's instructions to the current builder, and returns its results.
Values inlined(const Function& function, const Values& arguments);

}  // namespace systole::hlo

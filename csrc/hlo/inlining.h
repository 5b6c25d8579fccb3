#pragma once

#include <optional>

#include "hlo/builder.h"

// Putting functions together.
namespace systole::hlo {

Id define(Function& function, Type type);
Id add_parameter(Function& function, Type type);

// These append to the caller's body, and return the results. A precision goes to each dot and
// convolution that has none chosen yet, and a location to each instruction that lacks one.
Ids inline_call(Function& caller, const Function& callee, const Ids& arguments,
                std::optional<Precision> precision = {}, Location location = {});
Ids inline_formula(Function& caller, const Ids& arguments, const RegionBody& formula);

}  // namespace systole::hlo

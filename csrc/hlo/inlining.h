#pragma once

#include <optional>

#include "hlo/builder.h"
#include "hlo/printer.h"

// Putting functions together.
namespace systole::hlo {

using Ids = std::vector<Id>;

Id define(Function& function, Type type);
Id add_parameter(Function& function, Type type);

// These append to the caller's body, and return the results. Without a precision, it stays open.
Ids inline_call(Function& caller, const Function& callee, const Ids& arguments,
                std::optional<Precision> precision = {});
Ids inline_formula(Function& caller, const Ids& arguments, const RegionBody& formula);

}  // namespace systole::hlo

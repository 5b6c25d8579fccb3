#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

namespace systole::pjrt {

using Option = std::variant<bool, int64_t, double, std::string>;
using Options = std::map<std::string, Option>;

// A serialised CompileOptionsProto for a program that runs on any one device.
std::string compile_options(const Options& overrides);

}  // namespace systole::pjrt

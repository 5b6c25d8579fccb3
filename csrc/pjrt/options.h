#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace systole::pjrt {

// Only a client or a topology takes a list.
using Option = std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>;
using Options = std::map<std::string, Option>;

// The option that makes a program run on several devices together: their ids, as in "0,2,1,3".
inline constexpr const char* kChips = "chips";
// The shape of their slice. XLA knows it already, so it only tells a cache's entries apart.
inline constexpr const char* kSliceShape = "slice_shape";
// The option that has the plugin hand a program its arguments as one tuple.
inline constexpr const char* kTupledArguments = "tupled_arguments";

// A serialised CompileOptionsProto. Without kChips, the program runs on any one device.
std::string compile_options(const Options& overrides);

}  // namespace systole::pjrt

#pragma once

#include <string_view>

#include "target/target.h"

namespace systole::target::simulated {

constexpr std::string_view kLibrary = "simulator.pjrt.so";

Target make();

// The path of the CPU plugin that a simulated TPU computes with. Nothing for any other client.
std::optional<std::string> cpu_library(const pjrt::Client& client);

}  // namespace systole::target::simulated

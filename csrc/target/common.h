#pragma once

#include "target/target.h"

// What the targets are made from.
namespace systole::target {

// Each is in the folder of its name.
Target make_cpu();
Target make_cuda();
Target make_tpu();

// Plain StableHLO, with PyTorch's arithmetic, on a plugin that needs nothing special.
Target plain_target(std::string name);

// The cache identity of a plugin that is known by its path, size and time.
std::string identity_of_file(const pjrt::Client& client, const std::string& library);
// The variables through which XLA takes options, with their values.
std::string xla_variables();

}  // namespace systole::target

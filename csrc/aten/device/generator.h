#pragma once

#include <ATen/core/Generator.h>

#include "aten/device/common.h"

namespace systole::aten {

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// Advances the generator, or the device's own, and returns the key of one op's random bits. In a
// capture it does neither.
uint64_t next_random_key(const std::optional<at::Generator>& generator,
                         const execute::Device& device);

}  // namespace systole::aten

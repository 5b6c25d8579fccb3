#pragma once

#include <ATen/core/Generator.h>

#include "aten/device/common.h"

namespace systole::aten {

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// Advances the generator, or the device's own, and returns the key of one op's random bits.
uint64_t next_random_key(const std::optional<at::Generator>& generator,
                         const graph::Device& device);

// A word of a captured tape that holds 32 bits of a random op's key.
struct RandomWord {
  size_t position;
  int shift;
  bool starts_op;
};

// Set while the thread captures. No generator advances then.
std::vector<RandomWord>*& captured_random_words();

}  // namespace systole::aten

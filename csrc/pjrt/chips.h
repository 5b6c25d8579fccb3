#pragma once

#include "pjrt/client.h"

namespace systole::pjrt {

// A device's place in its slice.
struct Chip {
  int id;
  // Empty where the plugin has no grid.
  Dims coordinates;
};

Chip chip_of(const Plugin& plugin, PJRT_Device* device);
std::vector<Chip> chips_of(const Topology& topology);

}  // namespace systole::pjrt

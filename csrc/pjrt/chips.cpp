#include "pjrt/chips.h"

namespace systole::pjrt {
namespace {

Chip describe(const Plugin& plugin, PJRT_DeviceDescription* description) {
  Chip chip{PJRT_CALL(plugin, DeviceDescription_Id, .device_description = description).id, {}};
  const auto args =
      PJRT_CALL(plugin, DeviceDescription_Attributes, .device_description = description);
  for (const PJRT_NamedValue& value : std::span(args.attributes, args.num_attributes)) {
    if (std::string_view(value.name, value.name_size) == "coords" &&
        value.type == PJRT_NamedValue_kInt64List)
      chip.coordinates.assign(value.int64_array_value, value.int64_array_value + value.value_size);
  }
  return chip;
}

}  // namespace

Chip chip_of(const Plugin& plugin, PJRT_Device* device) {
  return describe(plugin,
                  PJRT_CALL(plugin, Device_GetDescription, .device = device).device_description);
}

std::vector<Chip> chips_of(const Topology& topology) {
  std::vector<Chip> chips;
  for (PJRT_DeviceDescription* description : topology.devices())
    chips.push_back(describe(topology.plugin(), description));
  return chips;
}

}  // namespace systole::pjrt

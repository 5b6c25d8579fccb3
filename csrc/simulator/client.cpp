// The client, its devices and their HBM.
#include <csignal>
#include <cstring>
#include <span>

#include "base/error.h"
#include "simulator/calls.h"
#include "simulator/control.h"
#include "simulator/slice.h"

namespace systole::simulator {
namespace {

// Devices are numbered along the chip's cores, and then x, y and z.
void place(PJRT_DeviceDescription& device, const Dims& grid) {
  int64_t rest = device.id / (grid.size() > 3 ? grid[3] : 1);
  for (size_t axis = 0; axis < 3; rest /= grid[axis++])
    device.coordinates.push_back(rest % grid[axis]);
  const auto add = [&](std::string_view name, PJRT_NamedValue_Type type) -> PJRT_NamedValue& {
    return device.attributes.emplace_back(
        PJRT_NamedValue{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                        .name = name.data(),
                        .name_size = name.size(),
                        .type = type,
                        .value_size = type == PJRT_NamedValue_kInt64 ? 1U : 3U});
  };
  add("coords", PJRT_NamedValue_kInt64List).int64_array_value = device.coordinates.data();
  add("core_on_chip", PJRT_NamedValue_kInt64).int64_value =
      grid.size() > 3 ? device.id % grid[3] : 0;
}

}  // namespace

void create_client(PJRT_Client_Create_Args& args) {
  std::map<std::string, std::string> texts;
  std::vector<PJRT_NamedValue> for_cpu;
  int64_t hbm_bytes = 0;
  Dims grid;
  for (const PJRT_NamedValue& option : std::span(args.create_options, args.num_options)) {
    const std::string name(option.name, option.name_size);
    if (option.type == PJRT_NamedValue_kString) {
      texts[name].assign(option.string_value, option.value_size);
    } else if (name == "hbm_bytes") {
      hbm_bytes = option.int64_value;
    } else if (name == "grid") {
      grid.assign(option.int64_array_value, option.int64_array_value + option.value_size);
    } else if (name == "cpu_device_count") {
      for_cpu.push_back(option);
    }
  }
  const bool is_tpu = texts.contains("cpu_library");
  const std::string library = is_tpu ? texts["cpu_library"] : control::wrapped_library();
  require(!library.empty(), "the simulator was not told where the CPU plugin is. Choose it with ",
          "TORCH_TPU_PLATFORM=simulated");
  // As libtpu does.
  if (is_tpu) std::signal(SIGTERM, [](int number) { std::_Exit(128 + number); });
  const bool is_one_of_many = texts.contains("joins_slice");
  const int first_id = is_one_of_many ? join_slice(grid.size() > 3 ? grid[3] : 1) : 0;
  if (is_one_of_many) grid = process_bounds();
  cpu::load(library);
  PJRT_Client* inner =
      CPU_CALL(Client_Create, .create_options = for_cpu.data(), .num_options = for_cpu.size())
          .client;
  const auto listed = CPU_CALL(Client_AddressableDevices, .client = inner);
  args.client = new PJRT_Client{.is_tpu = is_tpu,
                                .platform = is_tpu ? "tpu" : "cpu",
                                .version = (is_tpu ? "simulated on " : "wrapping ") + library,
                                .hbm_bytes = hbm_bytes,
                                .default_options = texts["default_options"],
                                .inner = inner,
                                .grid = grid};
  const std::string kind = is_tpu ? texts["kind"] + " (simulated)" : "cpu";
  for (size_t i = 0; i < listed.num_addressable_devices; ++i) {
    args.client->devices.push_back(new PJRT_Device{
        args.client, listed.addressable_devices[i], {first_id + static_cast<int>(i), kind}});
    if (!grid.empty()) place(args.client->devices.back()->description, grid);
  }
}

Charge charge(PJRT_Device& device, int64_t bytes, const char* purpose) {
  if (!device.client->is_tpu) return nullptr;
  const int64_t capacity = control::capacity(device.client->hbm_bytes);
  std::unique_lock lock(device.memory_mutex);
  const int64_t free = std::max<int64_t>(capacity - device.bytes_in_use, 0);
  if (bytes > free) {
    throw PJRT_Error(PJRT_Error_Code_RESOURCE_EXHAUSTED,
                     concat("cannot allocate ", bytes, " bytes of HBM for ", purpose, ": ", free,
                            " of ", capacity, " are free"));
  }
  device.bytes_in_use += bytes;
  device.peak_bytes = std::max(device.peak_bytes, device.bytes_in_use);
  lock.unlock();
  return {&device, [bytes](PJRT_Device* owner) {
            const std::lock_guard guard(owner->memory_mutex);
            owner->bytes_in_use -= bytes;
          }};
}

void memory_stats(PJRT_Device_MemoryStats_Args& args) {
  PJRT_Device& device = *args.device;
  if (!device.client->is_tpu)
    throw PJRT_Error(PJRT_Error_Code_UNIMPLEMENTED, "this plugin keeps no count of memory");
  // A newer XLA sets a field that our header's struct does not have.
  if (control::overruns_structs()) std::memset(static_cast<void*>(&args + 1), 0xff, 8);
  args.bytes_limit = control::capacity(device.client->hbm_bytes);
  args.bytes_limit_is_set = args.peak_bytes_in_use_is_set = true;
  const std::lock_guard lock(device.memory_mutex);
  args.bytes_in_use = device.bytes_in_use;
  args.peak_bytes_in_use = device.peak_bytes;
}

}  // namespace systole::simulator

const systole::simulator::ArrayPtr& PJRT_Buffer::live() const {
  systole::require(array != nullptr, "the buffer has been donated");
  return array;
}

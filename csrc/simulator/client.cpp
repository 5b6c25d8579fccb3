// The client, its devices and their HBM.
#include <cstring>
#include <span>

#include "base/error.h"
#include "simulator/calls.h"
#include "simulator/control.h"

namespace systole::simulator {

void create_client(PJRT_Client_Create_Args& args) {
  std::map<std::string, std::string> texts;
  std::vector<PJRT_NamedValue> for_cpu;
  int64_t hbm_bytes = 0;
  for (const PJRT_NamedValue& option : std::span(args.create_options, args.num_options)) {
    const std::string name(option.name, option.name_size);
    if (option.type == PJRT_NamedValue_kString) {
      texts[name].assign(option.string_value, option.value_size);
    } else if (name == "hbm_bytes") {
      hbm_bytes = option.int64_value;
    } else if (name == "cpu_device_count") {
      for_cpu.push_back(option);
    }
  }
  const bool is_tpu = texts.contains("cpu_library");
  const std::string library = is_tpu ? texts["cpu_library"] : control::wrapped_library();
  require(!library.empty(), "the simulator was not told where the CPU plugin is. Choose it with ",
          "TORCH_TPU_PLATFORM=simulated");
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
                                .inner = inner};
  const std::string kind = is_tpu ? texts["kind"] + " (simulated)" : "cpu";
  for (size_t i = 0; i < listed.num_addressable_devices; ++i) {
    args.client->devices.push_back(
        new PJRT_Device{args.client, listed.addressable_devices[i], {static_cast<int>(i), kind}});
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

#include "pjrt/handles.h"

#include <algorithm>

namespace systole::pjrt {

void destroy(const Plugin& plugin, PJRT_Event* event) {
  PJRT_CALL(plugin, Event_Destroy, .event = event);
}
void destroy(const Plugin& plugin, PJRT_Buffer* buffer) {
  PJRT_CALL(plugin, Buffer_Destroy, .buffer = buffer);
}
void destroy(const Plugin& plugin, PJRT_Executable* executable) {
  PJRT_CALL(plugin, Executable_Destroy, .executable = executable);
}
void destroy(const Plugin& plugin, PJRT_LoadedExecutable* executable) {
  PJRT_CALL(plugin, LoadedExecutable_Destroy, .executable = executable);
}
void destroy(const Plugin& plugin, PJRT_TopologyDescription* topology) {
  PJRT_CALL(plugin, TopologyDescription_Destroy, .topology = topology);
}

Options numbers_of(std::span<const PJRT_NamedValue> values) {
  Options numbers;
  for (const PJRT_NamedValue& value : values) {
    const std::string name(value.name, value.name_size);
    if (value.type == PJRT_NamedValue_kInt64) numbers[name] = value.int64_value;
    if (value.type == PJRT_NamedValue_kFloat) numbers[name] = double{value.float_value};
  }
  return numbers;
}

bool Event::ready() const { return PJRT_CALL(plugin(), Event_IsReady, .event = get()).is_ready; }

void Event::await() const { PJRT_CALL(plugin(), Event_Await, .event = get()); }

void Event::on_ready(std::function<void()> callback) const {
  using Context = std::pair<const Plugin*, std::function<void()>>;
  const auto run = [](PJRT_Error* error, void* raw) {
    const std::unique_ptr<Context> context(static_cast<Context*>(raw));
    context->first->discard(error);
    context->second();
  };
  PJRT_CALL(plugin(), Event_OnReady, .event = get(), .callback = run,
            .user_arg = new Context(&plugin(), std::move(callback)));
}

Event Buffer::defined() const {
  return {plugin(), PJRT_CALL(plugin(), Buffer_ReadyEvent, .buffer = get()).event};
}

Event Buffer::download(const Type& type, void* destination) const {
  Dims minor_to_major = range(std::ssize(type.dims));
  std::ranges::reverse(minor_to_major);
  PJRT_Buffer_MemoryLayout layout{
      .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
      .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                .minor_to_major = minor_to_major.data(),
                .minor_to_major_size = minor_to_major.size()},
      .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
  return {plugin(), PJRT_CALL(plugin(), Buffer_ToHostBuffer, .src = get(), .host_layout = &layout,
                              .dst = destination, .dst_size = static_cast<size_t>(type.bytes()))
                        .event};
}

Buffer Buffer::copy_to(PJRT_Device* device) const {
  return {
      plugin(),
      PJRT_CALL(plugin(), Buffer_CopyToDevice, .buffer = get(), .dst_device = device).dst_buffer};
}

Footprint Executable::footprint() const {
  const auto stats = PJRT_CALL(plugin(), Executable_GetCompiledMemoryStats, .executable = get());
  return {stats.argument_size_in_bytes, stats.output_size_in_bytes, stats.alias_size_in_bytes,
          stats.temp_size_in_bytes, stats.generated_code_size_in_bytes};
}

Options Executable::costs() const {
  const auto args = PJRT_CALL(plugin(), Executable_GetCostAnalysis, .executable = get());
  return numbers_of({args.properties, args.num_properties});
}

std::string Executable::serialize() const {
  const auto args = PJRT_CALL(plugin(), Executable_Serialize, .executable = get());
  const std::unique_ptr<PJRT_SerializedExecutable, decltype(args.serialized_executable_deleter)>
      owner(args.serialized_executable, args.serialized_executable_deleter);
  return {args.serialized_bytes, args.serialized_bytes_size};
}

Executable LoadedExecutable::executable() const {
  return {
      plugin(),
      PJRT_CALL(plugin(), LoadedExecutable_GetExecutable, .loaded_executable = get()).executable};
}

Event LoadedExecutable::launch(PJRT_Device* device, std::span<PJRT_Buffer* const> arguments,
                               std::span<PJRT_Buffer*> outputs, int launch_id,
                               std::span<const int64_t> kept) const {
  PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                              .launch_id = launch_id,
                              .non_donatable_input_indices = kept.data(),
                              .num_non_donatable_input_indices = kept.size()};
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** output_list = outputs.data();
  PJRT_Event* done = nullptr;
  PJRT_CALL(plugin(), LoadedExecutable_Execute, .executable = get(), .options = &options,
            .argument_lists = &argument_list, .num_devices = 1, .num_args = arguments.size(),
            .output_lists = &output_list, .device_complete_events = &done,
            .execute_device = device);
  return {plugin(), done};
}

}  // namespace systole::pjrt

#include "pjrt/handles.h"

#include <algorithm>

namespace systole::pjrt {
namespace {

template <class Call>
std::optional<Error> error_of(const Call& call) {
  try {
    call();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

struct Follower {
  const Plugin& plugin;
  std::function<void(bool)> finish;
  CompletionPtr completion;
};

// What `finish` holds is let go before any waiter goes on.
void end(Follower* follower, const std::optional<Error>& error) {
  const CompletionPtr completion = follower->completion;
  if (follower->finish) follower->finish(!error);
  delete follower;
  completion->error = error;
  completion->set();
}

}  // namespace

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

std::vector<const PJRT_NamedValue*> entries_of(const PJRT_NamedValue* first, size_t count) {
  std::vector<const PJRT_NamedValue*> entries;
  for (size_t i = 0; i < count; ++i) {
    const size_t stride = std::max(sizeof *first, (first->struct_size + 7) / 8 * 8);
    entries.push_back(reinterpret_cast<const PJRT_NamedValue*>(
        reinterpret_cast<const std::byte*>(first) + i * stride));
  }
  return entries;
}

Options numbers_of(const PJRT_NamedValue* first, size_t count) {
  Options numbers;
  for (const PJRT_NamedValue* value : entries_of(first, count)) {
    const std::string name(value->name, value->name_size);
    if (value->type == PJRT_NamedValue_kInt64) numbers[name] = value->int64_value;
    if (value->type == PJRT_NamedValue_kFloat) numbers[name] = double{value->float_value};
  }
  return numbers;
}

CompletionPtr succeeded() {
  static Completion* const shared = [] {
    auto* const completion = new Completion;
    completion->set();
    return completion;
  }();
  // It owns nothing, so a copy counts no references.
  return {CompletionPtr(), shared};
}

CompletionPtr failed(const Error& error) {
  auto completion = std::make_shared<Completion>();
  completion->error = error;
  completion->set();
  return completion;
}

CompletionPtr both(const CompletionPtr& first, const CompletionPtr& second) {
  if (first->is_set() && !first->error) return second;
  const auto joint = std::make_shared<Completion>();
  first->on_set([=] {
    second->on_set([=] {
      joint->error = first->error ? first->error : second->error;
      joint->set();
    });
  });
  return joint;
}

CompletionPtr Event::follow(std::function<void(bool)> finish) && {
  const auto await = [&] {
    return error_of([&] { PJRT_CALL(plugin(), Event_Await, .event = get()); });
  };
  bool is_ready = false;
  error_of([&] { is_ready = PJRT_CALL(plugin(), Event_IsReady, .event = get()).is_ready; });
  if (is_ready && !finish) {
    const std::optional<Error> error = await();
    return error ? failed(*error) : succeeded();
  }
  const auto completion = std::make_shared<Completion>();
  auto* const follower = new Follower{plugin(), std::move(finish), completion};
  const auto call_back = [](PJRT_Error* error, void* raw) {
    auto* const own = static_cast<Follower*>(raw);
    end(own, error_of([&] { own->plugin.check(error); }));
  };
  if (error_of([&] {
        PJRT_CALL(plugin(), Event_OnReady, .event = get(), .callback = call_back,
                  .user_arg = follower);
      })) {
    end(follower, await());
  }
  completion->event = std::move(*this);
  return completion;
}

Event Buffer::ready_event() const {
  return {plugin(), PJRT_CALL(plugin(), Buffer_ReadyEvent, .buffer = get()).event};
}

Event Buffer::download(const Type& type, void* destination) const {
  Dims minor_to_major = range(std::ssize(type.dims));
  std::ranges::reverse(minor_to_major);
  WithSlack<PJRT_Buffer_MemoryLayout> layout{
      {.struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
       .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                 .minor_to_major = minor_to_major.data(),
                 .minor_to_major_size = minor_to_major.size()},
       .type = PJRT_Buffer_MemoryLayout_Type_Tiled}};
  return {plugin(),
          PJRT_CALL(plugin(), Buffer_ToHostBuffer, .src = get(), .host_layout = &layout.fields,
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
  return numbers_of(args.properties, args.num_properties);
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
  WithSlack<PJRT_ExecuteOptions> options{{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                                          .launch_id = launch_id,
                                          .non_donatable_input_indices = kept.data(),
                                          .num_non_donatable_input_indices = kept.size()}};
  PJRT_Buffer* const* argument_list = arguments.data();
  PJRT_Buffer** output_list = outputs.data();
  PJRT_Event* done = nullptr;
  PJRT_CALL(plugin(), LoadedExecutable_Execute, .executable = get(), .options = &options.fields,
            .argument_lists = &argument_list, .num_devices = 1, .num_args = arguments.size(),
            .output_lists = &output_list, .device_complete_events = &done,
            .execute_device = device);
  return {plugin(), done};
}

}  // namespace systole::pjrt

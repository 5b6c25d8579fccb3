// The simulated TPU's table of PJRT calls. It has those that the runtime makes, and no others.
#include "simulator/calls.h"
#include "simulator/control.h"

namespace systole::simulator {
namespace {

// With a space after each.
std::string& call_names = *new std::string;

PJRT_Error* to_pjrt(const Status& status) { return status ? new PJRT_Error(*status) : nullptr; }

void raise(const Status& status) {
  if (status) throw PJRT_Error(*status);
}

void lend(const std::string& text, const char*& data, size_t& size) {
  data = text.data();
  size = text.size();
}

ArrayPtr array_of(const PJRT_Buffer* buffer) {
  const std::lock_guard lock(ownership);
  return buffer->live();
}

// Each call has its own type of arguments, and so its own copy of the statics.
template <class Args, class Body>
void define(PJRT_Error* (*&entry)(Args*), std::string_view call, Body call_body) {
  static const std::string_view name = call;
  static const Body body = call_body;
  call_names.append(name).append(" ");
  entry = [](Args* args) {
    return to_pjrt(status_of([&] {
      const control::Injected injected = control::enter(name);
      if constexpr (std::is_invocable_v<Body, Args&, Status>) {
        if (!injected.late) raise(injected.status);
        body(*args, injected.status);
      } else {
        // An object goes even if that call is to fail, or its HBM would be lost to later tests.
        if (!injected.status || name.ends_with("_Destroy")) body(*args);
        raise(injected.status);
      }
    }));
  };
}

#define DEFINE(name, ...) define(api.PJRT_##name, #name, __VA_ARGS__)
#define ANSWER(name, ...) DEFINE(name, [](PJRT_##name##_Args& args) { __VA_ARGS__; })

void define_errors_and_events(PJRT_Api& api) {
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) { delete args->error; };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    args->message = args->error->what();
    args->message_size = std::string_view(args->message).size();
  };
  ANSWER(Error_GetCode, args.code = args.error->code);
  ANSWER(Event_Destroy, delete args.event);
  ANSWER(Event_IsReady, args.is_ready = args.event->signal->is_set());
  ANSWER(Event_Await, raise(args.event->signal->wait().status));
  ANSWER(Event_Error, raise(args.event->signal->wait().status));
  DEFINE(Event_OnReady, [](PJRT_Event_OnReady_Args& args) {
    // The callback may destroy the event.
    const SignalPtr signal = args.event->signal;
    signal->then([callback = args.callback, context = args.user_arg](const Signal::End& end) {
      callback(to_pjrt(end.status), context);
    });
  });
}

void define_client(PJRT_Api& api) {
  DEFINE(Plugin_Initialize, [](PJRT_Plugin_Initialize_Args&) {});
  DEFINE(Client_Create, create_client);
  ANSWER(Client_PlatformName,
         lend(args.client->platform, args.platform_name, args.platform_name_size));
  ANSWER(Client_PlatformVersion,
         lend(args.client->version, args.platform_version, args.platform_version_size));
  DEFINE(Client_AddressableDevices, [](PJRT_Client_AddressableDevices_Args& args) {
    args.addressable_devices = args.client->devices.data();
    args.num_addressable_devices = args.client->devices.size();
  });
  ANSWER(Device_GetDescription, args.device_description = &args.device->description);
  DEFINE(Device_MemoryStats, memory_stats);
  ANSWER(DeviceDescription_Id, args.id = args.device_description->id);
  ANSWER(DeviceDescription_Kind,
         lend(args.device_description->kind, args.device_kind, args.device_kind_size));
  DEFINE(DeviceDescription_Attributes, [](PJRT_DeviceDescription_Attributes_Args& args) {
    args.attributes = args.device_description->attributes.data();
    args.num_attributes = args.device_description->attributes.size();
  });
}

void define_programs(PJRT_Api& api) {
  DEFINE(Client_Compile, compile);
  DEFINE(Executable_Serialize, serialize);
  DEFINE(Executable_DeserializeAndLoad, deserialize);
  DEFINE(Executable_GetCompiledMemoryStats, compiled_memory_stats);
  ANSWER(Executable_Destroy, delete args.executable);
  ANSWER(LoadedExecutable_GetExecutable,
         args.executable = new PJRT_Executable{args.loaded_executable->program});
  DEFINE(LoadedExecutable_Execute, execute);
  ANSWER(LoadedExecutable_Destroy, delete args.executable);
}

void define_buffers(PJRT_Api& api) {
  DEFINE(Client_BufferFromHostBuffer, upload);
  DEFINE(Buffer_ToHostBuffer, download);
  DEFINE(Buffer_CopyToDevice, copy_to_device);
  ANSWER(Buffer_ReadyEvent, args.event = new PJRT_Event{array_of(args.buffer)->ready});
  DEFINE(Buffer_OnDeviceSizeInBytes, [](PJRT_Buffer_OnDeviceSizeInBytes_Args& args) {
    const ArrayPtr array = array_of(args.buffer);
    args.on_device_size_in_bytes =
        array->device->client->is_tpu ? tiled_bytes(array->type) : array->type.bytes();
  });
  ANSWER(Buffer_Destroy, delete args.buffer);
}

PJRT_Api make_api() {
  PJRT_Api api{.struct_size = PJRT_Api_STRUCT_SIZE,
               .pjrt_api_version = {.struct_size = PJRT_Api_Version_STRUCT_SIZE,
                                    .major_version = PJRT_API_MAJOR,
                                    .minor_version = PJRT_API_MINOR}};
  define_errors_and_events(api);
  define_client(api);
  define_programs(api);
  define_buffers(api);
  return api;
}

const PJRT_Api table = make_api();

}  // namespace

extern "C" [[gnu::visibility("default")]] const PJRT_Api* GetPjrtApi() { return &table; }

extern "C" [[gnu::visibility("default")]] const char* simulator_calls() {
  return call_names.c_str();
}

}  // namespace systole::simulator

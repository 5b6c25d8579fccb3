#include "fake_plugin.h"

#include <pjrt_c_api.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

struct PJRT_Error {
  std::string message;
};

namespace {

struct Outcome {
  bool is_ready = false;
  std::string error;
  std::vector<std::function<void()>> callbacks;
};
using OutcomePtr = std::shared_ptr<Outcome>;

// One lock guards this and every Outcome.
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  fake_plugin::Behaviour behaviour;
  std::deque<OutcomePtr> running;
  std::vector<std::string> launches;
};
State& state = *new State;
using Lock = std::unique_lock<std::mutex>;

OutcomePtr finished() { return std::make_shared<Outcome>(true); }

bool mentions(const std::string& text, const std::string& word) {
  return !word.empty() && text.find(word) != std::string::npos;
}

[[noreturn]] void finish_launches() {
  for (;;) {
    Lock lock(state.mutex);
    state.changed.wait(lock,
                       [] { return !state.running.empty() && !state.behaviour.holds_launches; });
    const OutcomePtr outcome = state.running.front();
    state.running.pop_front();
    outcome->is_ready = true;
    const auto callbacks = std::move(outcome->callbacks);
    lock.unlock();
    state.changed.notify_all();
    for (const auto& callback : callbacks) callback();
  }
}

}  // namespace

struct PJRT_Event {
  OutcomePtr outcome;
};
struct PJRT_Buffer {
  OutcomePtr outcome;
  // Repeated to fill it.
  std::string bytes;
};
struct PJRT_LoadedExecutable {
  std::string text;
};

namespace {

// The runtime passes its status last, and it is the only i64 that these tests use.
void execute(PJRT_LoadedExecutable_Execute_Args& args) {
  const std::string& text = args.executable->text;
  const size_t arrow = text.find(") -> (");
  const std::string results = text.substr(arrow, text.find('\n') - arrow);
  const Lock lock(state.mutex);
  const auto outcome = state.running.emplace_back(std::make_shared<Outcome>());
  if (mentions(text, state.behaviour.crashes_on)) outcome->error = "the chip crashed";
  const ptrdiff_t count = std::ranges::count(results, '<');
  for (ptrdiff_t i = 0; i < count; ++i) {
    const int64_t value =
        i == count - 1 && mentions(results, "i64") ? state.behaviour.check_result : 0;
    args.output_lists[0][i] =
        new PJRT_Buffer{outcome, {reinterpret_cast<const char*>(&value), sizeof value}};
  }
  args.device_complete_events[0] = new PJRT_Event{outcome};
  state.launches.push_back(text);
  state.changed.notify_all();
}

PJRT_Error* await(PJRT_Event_Await_Args* args) {
  const Outcome& outcome = *args->event->outcome;
  Lock lock(state.mutex);
  state.changed.wait(lock, [&] { return outcome.is_ready; });
  return outcome.error.empty() ? nullptr : new PJRT_Error{outcome.error};
}

void on_ready(PJRT_Event_OnReady_Args& args) {
  const auto call = [callback = args.callback, argument = args.user_arg,
                     error = args.event->outcome->error] {
    callback(error.empty() ? nullptr : new PJRT_Error{error}, argument);
  };
  Lock lock(state.mutex);
  if (!args.event->outcome->is_ready) return args.event->outcome->callbacks.push_back(call);
  lock.unlock();
  call();
}

PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  std::string text(args->program->code, args->program->code_size);
  const Lock lock(state.mutex);
  if (mentions(text, state.behaviour.refuses)) return new PJRT_Error{"the compiler refused"};
  args->executable = new PJRT_LoadedExecutable{std::move(text)};
  return nullptr;
}

// The tests upload only elements of four bytes.
void upload(PJRT_Client_BufferFromHostBuffer_Args& args) {
  const size_t bytes = 4 * systole::product({args.dims, args.dims + args.num_dims});
  args.buffer = new PJRT_Buffer{finished(), {static_cast<const char*>(args.data), bytes}};
  args.done_with_host_buffer = new PJRT_Event{finished()};
}

void download(PJRT_Buffer_ToHostBuffer_Args& args) {
  const std::string& bytes = args.src->bytes;
  for (size_t i = 0; i < args.dst_size; ++i)
    static_cast<char*>(args.dst)[i] = bytes[i % bytes.size()];
  args.event = new PJRT_Event{args.src->outcome};
}

// Sets a function that cannot fail. The statement sees its arguments as `args`.
// NOLINTBEGIN(bugprone-macro-parentheses): it takes a name and a statement.
#define PROVIDE(name, statement)                                     \
  api.PJRT_##name = [](PJRT_##name##_Args* pointer) -> PJRT_Error* { \
    [[maybe_unused]] auto& args = *pointer;                          \
    statement;                                                       \
    return nullptr;                                                  \
  }
// NOLINTEND(bugprone-macro-parentheses)

PJRT_Api make_api() {
  static const std::array<PJRT_Device*, 1> devices{};
  PJRT_Api api{.struct_size = sizeof api};
  api.pjrt_api_version.major_version = PJRT_API_MAJOR;
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* args) { delete args->error; };
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* args) {
    args->message = args->error->message.data();
    args->message_size = args->error->message.size();
  };
  api.PJRT_Event_Await = await;
  api.PJRT_Client_Compile = compile;
  PROVIDE(Error_GetCode, args.code = PJRT_Error_Code_INTERNAL);
  PROVIDE(Plugin_Initialize, std::thread(finish_launches).detach());
  PROVIDE(Client_Create, {});
  PROVIDE(Client_PlatformName, args.platform_name = "");
  PROVIDE(Client_PlatformVersion, args.platform_version = "");
  PROVIDE(Client_AddressableDevices, args.addressable_devices = devices.data();
          args.num_addressable_devices = 1);
  PROVIDE(Device_GetDescription, {});
  PROVIDE(DeviceDescription_Kind, args.device_kind = "");
  PROVIDE(Client_BufferFromHostBuffer, upload(args));
  PROVIDE(Buffer_ToHostBuffer, download(args));
  PROVIDE(Buffer_ReadyEvent, args.event = new PJRT_Event{args.buffer->outcome});
  PROVIDE(Buffer_Destroy, delete args.buffer);
  PROVIDE(LoadedExecutable_Execute, execute(args));
  PROVIDE(LoadedExecutable_Destroy, delete args.executable);
  PROVIDE(Event_IsReady, const Lock lock(state.mutex);
          args.is_ready = args.event->outcome->is_ready);
  PROVIDE(Event_OnReady, on_ready(args));
  PROVIDE(Event_Destroy, delete args.event);
  return api;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = make_api();
  return &api;
}

namespace fake_plugin {

void behave(const Behaviour& behaviour) {
  const Lock lock(state.mutex);
  state.behaviour = behaviour;
  state.changed.notify_all();
}

void reset() {
  behave({});
  const Lock lock(state.mutex);
  state.launches.clear();
}

std::vector<std::string> launches() {
  const Lock lock(state.mutex);
  return state.launches;
}

}  // namespace fake_plugin

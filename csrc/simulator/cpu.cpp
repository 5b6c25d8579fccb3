#include "simulator/cpu.h"

#include <dlfcn.h>

#include <atomic>

#include "base/error.h"

namespace systole::simulator::cpu {
namespace {

std::atomic<const PJRT_Api*> loaded = nullptr;

}  // namespace

void load(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) fail("cannot load the CPU plugin: ", dlerror());
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(handle, "GetPjrtApi"));
  require(get_api != nullptr, library, " is no PJRT plugin");
  loaded = get_api();
  CPU_CALL(Plugin_Initialize);
}

const PJRT_Api& api() { return *loaded; }

void check(PJRT_Error* inner) {
  if (inner == nullptr) return;
  PJRT_Error_Message_Args text{.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = inner};
  api().PJRT_Error_Message(&text);
  const std::string message(text.message, text.message_size);
  const PJRT_Error_Code code = CPU_CALL(Error_GetCode, .error = inner).code;
  PJRT_Error_Destroy_Args args{.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = inner};
  api().PJRT_Error_Destroy(&args);
  throw PJRT_Error(code, message);
}

void await(PJRT_Event* inner) {
  const Status status = status_of([&] { CPU_CALL(Event_Await, .event = inner); });
  CPU_CALL(Event_Destroy, .event = inner);
  if (status) throw PJRT_Error(*status);
}

}  // namespace systole::simulator::cpu

#include "pjrt/plugin.h"

#include <dlfcn.h>
#include <pthread.h>

#include <map>
#include <mutex>

namespace systole::pjrt {
namespace {

bool forked = false;

const PJRT_Api* open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("cannot load it: ", dlerror());
  const auto get_api = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"));
  require(get_api != nullptr, "it is no PJRT plugin: it has no GetPjrtApi");
  const PJRT_Api* api = get_api();
  require(api != nullptr, "its GetPjrtApi returned nothing");
  require(api->pjrt_api_version.major_version == PJRT_API_MAJOR, "it has version ",
          api->pjrt_api_version.major_version, " of the PJRT API, not ", PJRT_API_MAJOR);
  return api;
}

}  // namespace

const Plugin& Plugin::load(const std::string& path) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<const PJRT_Api*, Plugin>;
  const std::lock_guard lock(mutex);
  const KeptSignalHandlers kept;
  const PJRT_Api* api = open_library(path);
  if (!loaded.contains(api)) {
    const Plugin plugin(api);
    PJRT_CALL(plugin, Plugin_Initialize);
    if (loaded.empty()) pthread_atfork(nullptr, nullptr, [] { forked = true; });
    loaded.emplace(api, plugin);
  }
  return loaded.at(api);
}

const PJRT_Extension_Base* Plugin::extension(PJRT_Extension_Type type) const {
  const PJRT_Extension_Base* found = api_->extension_start;
  while (found != nullptr && found->type != type) found = found->next;
  return found;
}

void Plugin::check(PJRT_Error* error) const {
  if (error == nullptr) return;
  WithSlack<PJRT_Error_Message_Args> text{
      {.struct_size = PJRT_Error_Message_Args_STRUCT_SIZE, .error = error}};
  api_->PJRT_Error_Message(&text.fields);
  const std::string message(text.fields.message, text.fields.message_size);
  WithSlack<PJRT_Error_GetCode_Args> code{
      {.struct_size = PJRT_Error_GetCode_Args_STRUCT_SIZE, .error = error}};
  discard(api_->PJRT_Error_GetCode(&code.fields));
  discard(error);
  // The CPU plugin wraps a failed allocation in an error of another code.
  if (code.fields.code == PJRT_Error_Code_RESOURCE_EXHAUSTED ||
      message.find("Out of memory") != std::string::npos)
    throw out_of_memory(concat("The plugin says \"", message, "\"."));
  throw Error(ErrorKind::runtime, message);
}

void Plugin::discard(PJRT_Error* error) const {
  if (error == nullptr) return;
  WithSlack<PJRT_Error_Destroy_Args> args{
      {.struct_size = PJRT_Error_Destroy_Args_STRUCT_SIZE, .error = error}};
  api_->PJRT_Error_Destroy(&args.fields);
}

KeptSignalHandlers::KeptSignalHandlers() {
  sigaction(SIGINT, nullptr, &interrupt_);
  sigaction(SIGTERM, nullptr, &terminate_);
}

KeptSignalHandlers::~KeptSignalHandlers() {
  sigaction(SIGINT, &interrupt_, nullptr);
  sigaction(SIGTERM, &terminate_, nullptr);
}

bool in_forked_child() { return forked; }

}  // namespace systole::pjrt

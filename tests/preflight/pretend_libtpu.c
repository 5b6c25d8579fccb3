// One file that is libtpu to preflight, and a TPU to the runtime: it passes on to the plugin in
// PRETEND_WITH, whose devices it calls PRETEND_KIND if that is set.
#include <dlfcn.h>
#include <pjrt_c_api.h>
#include <stdlib.h>
#include <string.h>

static PJRT_Error* platform_name(PJRT_Client_PlatformName_Args* args) {
  args->platform_name = "tpu";
  args->platform_name_size = 3;
  return NULL;
}

static PJRT_Error* kind(PJRT_DeviceDescription_Kind_Args* args) {
  args->device_kind = getenv("PRETEND_KIND");
  args->device_kind_size = strlen(args->device_kind);
  return NULL;
}

const PJRT_Api* GetPjrtApi(void) {
  static PJRT_Api api;
  const PJRT_Api* (*real)(void) = dlsym(dlopen(getenv("PRETEND_WITH"), RTLD_NOW), "GetPjrtApi");
  if (getenv("PRETEND_KIND") == NULL) return real();
  api = *real();
  api.PJRT_Client_PlatformName = platform_name;
  api.PJRT_DeviceDescription_Kind = kind;
  return &api;
}

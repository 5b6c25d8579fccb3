// The only place that goes by a platform's name or a plugin's file name.
#include "target/target.h"

#include <filesystem>

namespace systole::target {

const Target& named(const std::string& name) {
  for (const Target* target : {&cpu_target(), &cuda_target(), &tpu_target()}) {
    if (target->name == name) return *target;
  }
  throw Error(ErrorKind::value, concat("there is no target named ", name));
}

const Target& of_library(const std::string& path) {
  const std::string file = std::filesystem::path(path).filename();
  if (file.find("libtpu") != std::string::npos) return tpu_target();
  return file.find("cuda") != std::string::npos ? cuda_target() : cpu_target();
}

// A plugin that we do not know is taken for a GPU's.
const Target& of_client(const pjrt::Client& client) {
  const std::string name = client.platform();
  return name == "tpu" ? tpu_target() : name == "cpu" ? cpu_target() : cuda_target();
}

}  // namespace systole::target

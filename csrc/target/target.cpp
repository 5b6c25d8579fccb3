// The only place that goes by a platform's name or a plugin's file name.
#include "target/target.h"

#include <filesystem>

#include "target/common.h"

namespace systole::target {

const Target& named(const std::string& name) {
  static const auto& targets = *new std::array{make_cpu(), make_cuda(), make_tpu()};
  for (const Target& target : targets) {
    if (target.name == name) return target;
  }
  throw Error(ErrorKind::value, concat("there is no target named ", name));
}

const Target& of_library(const std::string& path) {
  const std::string file = std::filesystem::path(path).filename();
  if (file.find("libtpu") != std::string::npos) return named("tpu");
  return named(file.find("cuda") != std::string::npos ? "cuda" : "cpu");
}

// A plugin that we do not know is taken for a GPU's.
const Target& of_client(const pjrt::Client& client) {
  const std::string name = client.platform();
  return named(name == "tpu" || name == "cpu" ? name : "cuda");
}

}  // namespace systole::target

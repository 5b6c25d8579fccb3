// What all targets share, and the only place that goes by a platform's or a plugin's name.
#include "target/target.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "hlo/as_written.h"
#include "hlo/channels_last.h"
#include "hlo/fusion_limits.h"
#include "hlo/recomputation.h"
#include "hlo/threefry.h"
#include "lowering/core/forms.h"
#include "target/simulated/target.h"

namespace systole::target {
namespace {

pjrt::Client open_plainly(const std::string& library, const pjrt::Options& client_options) {
  return {pjrt::Plugin::load(library), client_options};
}

}  // namespace

const Target& named(const std::string& name) {
  static const auto& targets =
      *new std::array{make_cpu(), make_plain_cpu(), make_cuda(), make_tpu(), simulated::make()};
  for (const Target& target : targets) {
    if (target.name == name) return target;
  }
  throw Error(ErrorKind::value, concat("there is no target named ", name));
}

const Target& of_library(const std::string& path) {
  const std::string file = std::filesystem::path(path).filename();
  if (file == simulated::kLibrary) return named("simulated");
  if (file.find("libtpu") != std::string::npos) return named("tpu");
  return named(file.find("cuda") != std::string::npos ? "cuda" : "cpu");
}

// A plugin that we do not know is taken for a GPU's.
const Target& of_client(const pjrt::Client& client) {
  if (simulated::cpu_library(client)) return named("simulated");
  const std::string name = client.platform();
  return named(name == "tpu" || name == "cpu" ? name : "cuda");
}

std::string identity_of_file(const pjrt::Client& client, const std::string& library) {
  struct stat file{};
  stat(library.c_str(), &file);
  return concat(library, '\n', file.st_size, ' ', file.st_mtim.tv_sec, ' ', file.st_mtim.tv_nsec,
                '\n', client.platform(), ' ', client.version(), '\n',
                client.kind(client.devices()[0]), '\n', xla_variables());
}

Target plain_target(std::string name) {
  static const auto& forms = *new lowering::Forms;
  return {
      .name = std::move(name),
      .forms = &forms,
      .passes = {hlo::with_mask_formulas, hlo::with_channels_last, hlo::with_recomputation_kept,
                 hlo::with_fusion_limits, hlo::as_written},
      // Without these, XLA drops NaNs in `maximum` and skips the rounding to a 16-bit float.
      .options = {{"xla_cpu_enable_fast_min_max", false}, {"xla_allow_excess_precision", false}},
      .open = open_plainly,
      .cache_identity = identity_of_file};
}

std::string xla_variables() {
  // Those for a slice's start-up change no program, and preflight's bundles are made without them.
  const auto compiler_flags = [](const char* all) {
    std::istringstream flags(all);
    std::string kept;
    for (std::string flag; flags >> flag;) {
      if (!flag.starts_with("--slicebuilder_") && !flag.starts_with("--megascale_use_insecure") &&
          !flag.starts_with("--undefok="))
        kept += concat(kept.empty() ? "" : " ", flag);
    }
    return kept;
  };
  std::string text;
  for (const char* name : {"XLA_FLAGS", "LIBTPU_INIT_ARGS"}) {
    const char* value = std::getenv(name);
    text += concat(name, '=', compiler_flags(value != nullptr ? value : ""), '\n');
    // XLA also takes the name of a file with the flags.
    if (std::error_code ignored;
        value != nullptr && std::filesystem::is_regular_file(value, ignored))
      text += concat(std::ifstream(value).rdbuf());
  }
  return text;
}

}  // namespace systole::target

#include "target/common.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>

#include "hlo/as_written.h"
#include "hlo/channels_last.h"
#include "lowering/core/forms.h"

namespace systole::target {
namespace {

pjrt::Client open_plainly(const std::string& library, const pjrt::Options& client_options) {
  return {pjrt::Plugin::load(library), client_options};
}

}  // namespace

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
      .passes = {hlo::with_channels_last, hlo::as_written},
      // Without these, XLA drops NaNs in `maximum` and skips the rounding to a 16-bit float.
      .options = {{"xla_cpu_enable_fast_min_max", false}, {"xla_allow_excess_precision", false}},
      .open = open_plainly,
      .cache_identity = identity_of_file};
}

std::string xla_variables() {
  std::string text;
  for (const char* name : {"XLA_FLAGS", "LIBTPU_INIT_ARGS"}) {
    const char* value = std::getenv(name);
    text += concat(name, '=', value != nullptr ? value : "", '\n');
    // XLA also takes the name of a file with the flags.
    if (std::error_code ignored;
        value != nullptr && std::filesystem::is_regular_file(value, ignored))
      text += concat(std::ifstream(value).rdbuf());
  }
  return text;
}

}  // namespace systole::target

// What the simulated TPU needs to run programs. They are lowered for a real one.
#include "target/simulated/target.h"

namespace systole::target::simulated {
namespace {

// The plugin adds these itself, so the runtime passes only what it would pass to libtpu.
std::string default_options() {
  pjrt::Options options = named("cpu").guest_options;
  options.insert(named("cpu").options.begin(), named("cpu").options.end());
  return pjrt::compile_options(options);
}

pjrt::Client open(const std::string& library, const pjrt::Options& client_options) {
  // XLA reads its flags once, for the first client. So the simulator's own client gets those that
  // the CPU plugin is usually opened with.
  named("cpu").open(std::get<std::string>(client_options.at("cpu_library")),
                    {{"cpu_device_count", int64_t{1}}});
  pjrt::Options options = client_options;
  options["default_options"] = default_options();
  return {pjrt::Plugin::load(library), options};
}

// Its programs are the CPU plugin's code for this host.
std::string cache_identity(const pjrt::Client& client, const std::string& library) {
  return concat(identity_of_file(client, library),
                named("cpu").cache_identity(client, *cpu_library(client)), default_options());
}

}  // namespace

std::optional<std::string> cpu_library(const pjrt::Client& client) {
  constexpr std::string_view kPrefix = "simulated on ";
  const std::string version = client.version();
  return version.starts_with(kPrefix) ? std::optional(version.substr(kPrefix.size()))
                                      : std::nullopt;
}

Target make() {
  Target target = make_tpu();
  target.name = "simulated";
  target.jax_platforms = {};
  target.links_processes = false;
  target.facts.runs_mosaic = false;
  target.open = open;
  target.cache_identity = cache_identity;
  return target;
}

}  // namespace systole::target::simulated

// All that XLA's CPU plugin gets and another target does not.
#include "target/target.h"

#include <fstream>

#include "target/cpu/forms.h"
#include "target/cpu/plugin.h"
#include "target/cpu/sized_forms.h"

namespace systole::target {
namespace {

// It compiles for this host's instruction set, and a home folder may be shared.
std::string processor_features() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("flags") || line.starts_with("Features")) return line;
  }
  return "";
}

}  // namespace

Target make_cpu() {
  Target target = plain_target("cpu");
  target.shares_host = true;
  // Its results take the host's memory, and it is slow enough for fewer to keep it busy.
  target.tuning.most_bytes_in_flight = 32 << 20;
  target.tuning.prefers_transposed_weights = true;
  target.facts.integer_convolution_bits = 64;
  target.forms = new cpu::CpuForms;
  target.passes.insert(target.passes.begin(), cpu::with_sized_forms);
  // This gains a few percent on hosts with AVX-512.
  target.options["xla_cpu_prefer_vector_width"] = int64_t{512};
  // Barriers have to last: they steer fusion, and hide the zero of hlo/as_written.h from LLVM.
  target.options["xla_disable_hlo_passes"] = std::string("cse_barrier_expander");
  // Its library of bfloat16 products refuses some forms that only CpuForms avoids.
  target.guest_options["xla_cpu_experimental_ynn_fusion_type"] = std::string();
  target.open = cpu::open;
  target.cache_identity = [](const pjrt::Client& client, const std::string& library) {
    return concat(identity_of_file(client, library), processor_features(), '\n');
  };
  return target;
}

}  // namespace systole::target

// All that XLA's CPU plugin gets and another target does not.
#include "target/target.h"

#include <fstream>
#include <utility>

#include "hlo/channels_last.h"
#include "target/cpu/early_results.h"
#include "target/cpu/forms.h"
#include "target/cpu/gathers.h"
#include "target/cpu/kernel_choice.h"
#include "target/cpu/narrow_products.h"
#include "target/cpu/plugin.h"
#include "target/cpu/rounding.h"
#include "target/cpu/sized_forms.h"
#include "target/cpu/small_loops.h"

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

Target make_plain_cpu() {
  Target target = plain_target("plain_cpu");
  target.shares_host = true;
  target.tuning.prefers_transposed_weights = true;
  target.facts.integer_convolution_bits = 64;
  target.forms = new cpu::CpuForms;
  target.passes.insert(target.passes.begin(), cpu::with_row_gathers);
  const auto replace = std::ranges::find(target.passes, &hlo::with_channels_last);
  *replace = hlo::with_late_transposes;
  target.passes.insert(replace + 1, {cpu::with_sized_forms, cpu::without_barriers_in_small_loops});
  target.passes.insert(target.passes.end(),
                       {cpu::with_early_results, cpu::with_safe_narrow_products});
  // This gains a few percent on hosts with AVX-512.
  target.options["xla_cpu_prefer_vector_width"] = int64_t{512};
  // Barriers have to last: they steer fusion, and hide the zero of hlo/as_written.h from LLVM.
  const std::string disabled_passes = "cse_barrier_expander";
  target.options["xla_disable_hlo_passes"] = disabled_passes;
  // The default would start all the rounds of a loop side by side, each with memory of its own.
  target.options["xla_cpu_enable_concurrency_optimized_scheduler"] = false;
  // This halves the time to compile them, and they run as fast.
  target.small_program_options["xla_backend_optimization_level"] = int64_t{1};
  // Waking a second thread takes longer than a loop over so few elements.
  target.small_program_options["xla_disable_hlo_passes"] =
      disabled_passes + ",cpu-parallel-task-assigner";
  target.most_small_bytes = 256 << 10;
  // Its library of bfloat16 products refuses some forms that only these passes avoid.
  target.guest_options["xla_cpu_experimental_ynn_fusion_type"] = std::string();
  target.open = cpu::open;
  target.release_spare_memory = cpu::release_spare_memory;
  target.computes_on_host = cpu::is_cpu_plugin;
  target.cache_identity = [](const pjrt::Client& client, const std::string& library) {
    return concat(identity_of_file(client, library), processor_features(), '\n');
  };
  return target;
}

Target make_cpu() {
  Target target = make_plain_cpu();
  target.exports_for = std::exchange(target.name, "cpu");
  target.tuning.prefers_transposed_weights = false;
  const auto put_before = [&](Target::Pass later, Target::Pass pass) {
    target.passes.insert(std::ranges::find(target.passes, later), pass);
  };
  put_before(cpu::with_sized_forms, cpu::with_reduction_kernels);
  put_before(cpu::with_safe_narrow_products, cpu::with_kernels);
  put_before(cpu::with_safe_narrow_products, cpu::with_wide_rounding);
  return target;
}

}  // namespace systole::target

#pragma once

#include "hlo/builder.h"
#include "pjrt/plugin.h"

// Programs call the kernels of target/cpu/kernels through XLA's foreign function interface.
namespace systole::target::cpu {

enum class Kernel : uint8_t {
  product,
  fold,
  running_sums,
  copy,
  scatter_rows,
  order_rows,
  find_top
};

// The numbers are as the kernel's header says.
hlo::Value call_kernel(Kernel kernel, const hlo::Values& operands, const Type& result,
                       const Dims& numbers);

// The plugin runs a program on the thread that launches it if it counts few operations there, and
// it counts none for a call. So a program of long calls gets a short loop that it does count.
hlo::Function with_counted_work(hlo::Function function);

// Comes before the plugin compiles or loads such a program.
void register_kernels(const pjrt::Plugin& plugin);

}  // namespace systole::target::cpu

#include "target/cpu/kernel_calls.h"

#include <mutex>
#include <utility>

#include "hlo/attributes.h"
#include "hlo/inlining.h"
#include "target/cpu/kernels/moving.h"
#include "target/cpu/kernels/product.h"
#include "target/cpu/kernels/reducing.h"
#include "target/cpu/kernels/sorting.h"

namespace systole::target::cpu {
namespace {

// The disk cache keeps programs by their text, so this changes with the meaning of any number.
constexpr std::string_view kTarget = "systole_kernel_1";

bool calls_kernel(const hlo::Instruction& instruction) {
  return instruction.attributes &&
         std::holds_alternative<hlo::attr::ForeignCall>(*instruction.attributes);
}

void run_kernel(const pjrt::ffi::Call& call) {
  NumberReader in(call.numbers);
  switch (static_cast<Kernel>(in.number())) {
    case Kernel::product:
      return multiply(call, in);
    case Kernel::fold:
      return fold(call, in);
    case Kernel::running_sums:
      return running_sums(call, in);
    case Kernel::copy:
      return copy_strided(call, in);
    case Kernel::scatter_rows:
      return scatter_rows(call, in);
    case Kernel::order_rows:
      return order_rows(call, in);
    case Kernel::find_top:
      return find_top(call, in);
  }
}

}  // namespace

hlo::Value call_kernel(Kernel kernel, const hlo::Values& operands, const Type& result,
                       const Dims& numbers) {
  return emit(hlo::Opcode::custom_call, operands, result,
              hlo::attr::ForeignCall{std::string(kTarget),
                                     inserted(numbers, 0, static_cast<int64_t>(kernel)),
                                     kernel == Kernel::scatter_rows});
}

hlo::Function with_counted_work(hlo::Function function) {
  using namespace hlo;
  constexpr int64_t kCountedElements = 4096, kMostInlineElements = 256 << 10;
  prune(function);
  int64_t elements = 0;
  bool is_counted = false;
  for_each_instruction(function.body, [&](const Instruction& instruction) {
    const Algebra algebra = traits(instruction.opcode).algebra;
    is_counted = is_counted || ((algebra == Algebra::sum || algebra == Algebra::function) &&
                                function.types[instruction.results[0]].numel() >= kCountedElements);
    if (!calls_kernel(instruction)) return;
    for (const Id id : instruction.operands) elements += function.types[id].numel();
    elements += function.types[instruction.results[0]].numel();
  });
  if (is_counted || elements <= kMostInlineElements) return function;
  std::vector<Instruction> rest = std::exchange(function.body.instructions, {});
  Ids unused = inline_formula(function, {}, [](const Values& /*none*/) {
    return Values{iota({kCountedElements}, 0) + barrier(scalar(i32, 0))};
  });
  std::ranges::move(rest, std::back_inserter(function.body.instructions));
  for_each_instruction(function.body, [&](Instruction& instruction) {
    if (calls_kernel(instruction))
      std::ranges::move(std::exchange(unused, {}), std::back_inserter(instruction.operands));
  });
  return function;
}

void register_kernels(const pjrt::Plugin& plugin) {
  static std::once_flag once;
  std::call_once(once, [&] { pjrt::ffi::set_handler(plugin, kTarget, run_kernel); });
}

}  // namespace systole::target::cpu

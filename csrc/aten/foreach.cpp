// A `_foreach` op is PyTorch's loop over the op that it repeats, run as one op and one launch.
#include "aten/foreach.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "aten/common.h"
#include "aten/mode.h"

namespace systole::aten {
namespace {

constexpr c10::DispatchKey kLoop = c10::DispatchKey::CompositeExplicitAutograd;

void run_loop(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const OpScope scope;
  op.callBoxedForDispatchKey(kLoop, *stack);
  // The lists may span devices.
  for (const auto& device : graph::Runtime::get().devices()) scope.finish(*device);
}

}  // namespace

void register_foreach() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten",
                                             c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("aten::_foreach_")) continue;
    const auto op = dispatcher.findSchema(name);
    if (op && op->hasKernelForDispatchKey(kLoop) &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<run_loop>());
    }
  }
}

}  // namespace systole::aten

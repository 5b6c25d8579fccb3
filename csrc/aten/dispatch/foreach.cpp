// A `_foreach` op is PyTorch's loop over the op that it repeats, run as one op and one launch.
#include "aten/dispatch/foreach.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <set>

#include "aten/device/common.h"
#include "aten/device/op_scope.h"

namespace systole::aten {
namespace {

constexpr c10::DispatchKey kLoop = c10::DispatchKey::CompositeExplicitAutograd;

template <class Loop>
void as_one_op(c10::ArrayRef<c10::IValue> arguments, const Loop& loop) {
  const OpScope scope;
  // The lists may span devices.
  std::set<c10::DeviceIndex> devices;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensorList()) continue;
    for (const c10::IValue& element : argument.toListRef()) {
      if (on_tpu(element.toTensor())) devices.insert(element.toTensor().device().index());
    }
  }
  {
    static std::atomic<int64_t> last_call = 0;
    const auto restore =
        c10::make_scope_exit([outside = std::exchange(trace::context.list_call, {++last_call})] {
          trace::context.list_call = outside;
        });
    loop();
  }
  for (c10::DeviceIndex index : devices) scope.finish(device_at(index));
}

void run_loop(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  as_one_op(torch::jit::last(*stack, op.schema().arguments().size()),
            [&] { op.callBoxedForDispatchKey(kLoop, *stack); });
}

}  // namespace

void TensorByTensor::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                torch::jit::Stack* stack) const {
  const auto all = torch::jit::last(*stack, op.schema().arguments().size());
  const auto length = [](const c10::IValue& x) { return x.isList() ? x.toListRef().size() : 0; };
  const size_t count = length(all[0]);
  if (count < 2 || std::ranges::any_of(
                       all,
                       [&](const c10::IValue& argument) {
                         return length(argument) != 0 && length(argument) != count;
                       })) {
    return kernel_(op, keys, stack);
  }
  as_one_op(all, [&] {
    for (size_t i = 0; i < count; ++i) {
      torch::jit::Stack one(all.begin(), all.end());
      for (c10::IValue& argument : one) {
        if (length(argument) > 0)
          argument = c10::List<at::Tensor>{argument.toListRef()[i].toTensor()};
      }
      kernel_(op, keys, &one);
    }
  });
  torch::jit::drop(*stack, all.size());
}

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

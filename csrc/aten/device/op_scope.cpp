#include "aten/device/op_scope.h"

#include <ATen/Context.h>

#include "aten/device/backward.h"
#include "aten/device/common.h"
#include "trace/lines.h"

namespace systole::aten {
namespace {

using observe::Listener;
using trace::context, trace::Cut, trace::Mode;

void recover_from_lack_of_memory() {
  execute::Runtime* const runtime = execute::Runtime::if_open();
  if (runtime == nullptr) return;
  for (const auto& device : runtime->devices()) {
    DeviceLock lock(*device);
    if (lock.failures().excuses_memory(context.thread)) lock.recover();
  }
}

}  // namespace

const trace::Settings& settings() {
  return context.inside_op ? context.settings : trace::load_settings(users_thread());
}

hlo::Precision precision_for(const hlo::Fragment& fragment) {
  if (!fragment.has_matmul) return hlo::Precision::highest;
  if (const std::optional<hlo::Precision> chosen = settings().precision) return *chosen;
  // These are the two flags that set_float32_matmul_precision sets; its getter can raise.
  const auto of = [](at::Float32Backend backend) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
  };
  if (of(at::Float32Backend::MKLDNN) == at::Float32Precision::BF16) return hlo::Precision::fastest;
  return of(at::Float32Backend::CUDA) == at::Float32Precision::TF32 ? hlo::Precision::high
                                                                    : hlo::Precision::highest;
}

OpScope::OpScope() : outermost_(!context.inside_op) {
  if (!outermost_) return;
  context.thread = users_thread();
  if (execute::FailureLog::any_excuse() && context.capture == nullptr)
    with_torch_errors(recover_from_lack_of_memory);
  notify(&Listener::op_started);
  trace::load_settings(context.thread);
  if (context.capture != nullptr) context.history = trace::lines::here();
  ++context.call;
  context.inside_op = true;
}

OpScope::~OpScope() { context.inside_op = !outermost_; }

void OpScope::finish(execute::Device& device) const {
  if (context.capture != nullptr) return;
  const Mode mode = context.settings.mode;
  if (outermost_) notify(&Listener::op_finished);
  if (outermost_ && context.wants_lines) trace::lines::note_wanted();
  if (outermost_ && context.departures != 0)
    notify(&Listener::departed, std::exchange(context.departures, 0));
  with_torch_errors([&] {
    if (mode == Mode::debug) {
      device.flush(Cut::op);
      device.synchronize();
    } else if (outermost_) {
      const bool starts_backward = watch_backward(device);
      if (mode == Mode::strict) return device.flush(Cut::op);
      if (starts_backward) device.flush(Cut::forward);
      if (device.is_full()) device.flush(Cut::full);
    }
  });
}

void note_lack_of_memory(execute::Device& device) {
  context.thread = users_thread();
  DeviceLock(device).failures().excuse_memory(context.thread, true);
}

}  // namespace systole::aten

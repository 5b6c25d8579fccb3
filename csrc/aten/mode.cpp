#include "aten/mode.h"

#include <ATen/Context.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include "aten/common.h"
#include "graph/rehearsal.h"

namespace systole::aten {
namespace {

thread_local bool inside_op = false;

// The end of backward is a cut that every training loop agrees on.
void cut_when_backward_ends(graph::Device& device) {
  thread_local std::pair last{-1, -1};
  const std::pair current{torch::autograd::get_current_graph_task_id(), device.index()};
  if (current.first < 0 || current == std::exchange(last, current)) return;
  torch::autograd::Engine::get_default_engine().queue_callback([&device] {
    RECORD_FUNCTION("tpu: end of backward", c10::ArrayRef<const c10::IValue>());
    device.flush(graph::Cut::backward);
  });
}

}  // namespace

Settings settings;

hlo::Precision matmul_precision() {
  if (const std::optional<hlo::Precision> chosen = settings.precision) return *chosen;
  // These are the two flags that set_float32_matmul_precision sets; its getter can raise.
  const auto of = [](at::Float32Backend backend) {
    return at::globalContext().float32Precision(backend, at::Float32Op::MATMUL);
  };
  if (of(at::Float32Backend::MKLDNN) == at::Float32Precision::BF16) return hlo::Precision::fastest;
  return of(at::Float32Backend::CUDA) == at::Float32Precision::TF32 ? hlo::Precision::high
                                                                    : hlo::Precision::highest;
}

OpScope::OpScope() : outermost_(!inside_op) {
  if (const auto* rehearsal = graph::Rehearsal::current(); rehearsal != nullptr && outermost_)
    graph::current_site = rehearsal->setup.locate();
  inside_op = true;
}

OpScope::~OpScope() { inside_op = !outermost_; }

void OpScope::finish(graph::Device& device) const {
  if (graph::captured_tape() != nullptr) return;
  const Mode mode = settings.mode.load(std::memory_order_relaxed);
  if (outermost_) graph::metrics().ops.fetch_add(1, std::memory_order_relaxed);
  if (mode == Mode::debug) {
    device.flush(graph::Cut::op);
    with_torch_errors([&] { device.synchronize(); });
  } else if (outermost_ && mode == Mode::strict) {
    device.flush(graph::Cut::op);
  } else if (outermost_) {
    cut_when_backward_ends(device);
    if (device.full()) device.flush(graph::Cut::full);
  }
}

void flush_all(graph::Cut cut) {
  if (graph::Runtime* runtime = graph::Runtime::if_open()) {
    for (const auto& device : runtime->devices()) device->flush(cut);
  }
}

}  // namespace systole::aten

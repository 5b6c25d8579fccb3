#include "aten/device/mode.h"

#include <ATen/Context.h>

#include "aten/device/backward.h"
#include "aten/device/common.h"
#include "preflight/rehearsal.h"

namespace systole::aten {
namespace {

thread_local bool inside_op = false;

// The user's threads that have been refused memory since their last op, in backward too.
struct Refused {
  std::atomic<bool> any = false;
  std::mutex mutex;
  std::map<graph::ThreadId, graph::Device*> devices;
};
Refused& refused = *new Refused;

void recover_from_refusal() {
  std::unique_lock lock(refused.mutex);
  const auto entry = refused.devices.extract(graph::current_thread);
  refused.any = !refused.devices.empty();
  lock.unlock();
  if (entry) with_torch_errors([&] { entry.mapped()->recover(); });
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
  if (outermost_) graph::current_thread = users_thread();
  if (refused.any.load(std::memory_order_relaxed) && outermost_ &&
      graph::captured_tape() == nullptr)
    recover_from_refusal();
  if (const auto* rehearsal = graph::Rehearsal::current(); rehearsal != nullptr && outermost_)
    graph::current_site = rehearsal->setup.locate();
  inside_op = true;
}

OpScope::~OpScope() { inside_op = !outermost_; }

void OpScope::finish(graph::Device& device) const {
  if (graph::captured_tape() != nullptr) return;
  const Mode mode = settings.mode.load(std::memory_order_relaxed);
  if (outermost_) graph::metrics().ops.fetch_add(1, std::memory_order_relaxed);
  with_torch_errors([&] {
    if (mode == Mode::debug) {
      device.flush(graph::Cut::op);
      device.synchronize();
    } else if (outermost_) {
      watch_backward(device);
      if (mode == Mode::strict || device.full())
        device.flush(mode == Mode::strict ? graph::Cut::op : graph::Cut::full);
    }
  });
}

void note_lack_of_memory(graph::Device& device) {
  graph::current_thread = users_thread();
  device.note_refusal();
  const std::lock_guard lock(refused.mutex);
  refused.devices[graph::current_thread] = &device;
  refused.any = true;
}

void flush_all(graph::Cut cut) {
  if (graph::Runtime* runtime = graph::Runtime::if_open()) {
    for (const auto& device : runtime->devices()) device->flush(cut);
  }
}

}  // namespace systole::aten

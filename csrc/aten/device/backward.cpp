#include "aten/device/backward.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "aten/device/snapshot.h"

namespace systole::aten {
namespace {

namespace autograd = torch::autograd;

trace::ThreadId id_of(uint64_t autograds) { return {static_cast<int64_t>(autograds)}; }

// One backward pass on one device, with the passes nested in it by reentrant checkpointing.
class Pass {
 public:
  Pass(execute::Device& device, trace::ThreadId thread) : device_(device), thread_(thread) {}

  trace::ThreadId thread() const { return thread_; }
  bool is_under_way_on(const execute::Device& device) const {
    return &device == &device_ && !is_finished_;
  }

  // Of the leaves that the current graph task reaches.
  void save_gradients() {
    Part& part = parts_.emplace_back();
    for (autograd::Node* node : *autograd::get_current_graph_task_nodes_in_graph()) {
      if (typeid(*node) != typeid(autograd::AccumulateGrad)) continue;
      const at::Tensor& leaf = static_cast<autograd::AccumulateGrad*>(node)->variable;
      if (!leaf.defined() || leaf.device() != torch_device(device_)) continue;
      part.leaves.push_back(leaf);
      // Adding to a sparse gradient replaces its parts, which a shallow copy keeps.
      const at::Tensor& gradient = leaf.grad();
      part.gradients.push_back(gradient.defined() && gradient.is_sparse() ? gradient.variable_data()
                                                                          : gradient);
    }
    part.snapshot.emplace(Snapshot::Phase::backward, part.gradients, &device_);
  }

  void finish() {
    RECORD_FUNCTION("tpu: checks of backward", c10::ArrayRef<const c10::IValue>());
    trace::context.thread = thread_;
    is_finished_ = true;
    std::list<Part> parts = std::exchange(parts_, {});
    try {
      for (Part& part : parts) part.snapshot->validate(gradients_of(part.leaves));
    } catch (const c10::Error&) {
      // The outermost comes last, since it has the oldest values.
      for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
        for (size_t i = 0; i < part->leaves.size(); ++i)
          part->leaves[i].mutable_grad() = part->gradients[i];
        part->snapshot->restore();
      }
      throw;
    }
  }

 private:
  struct Part {
    std::vector<at::Tensor> leaves, gradients;
    std::optional<Snapshot> snapshot;
  };

  static std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& leaves) {
    std::vector<at::Tensor> gradients;
    gradients.reserve(leaves.size());
    for (const at::Tensor& leaf : leaves) gradients.push_back(leaf.grad());
    return gradients;
  }

  execute::Device& device_;
  const trace::ThreadId thread_;
  std::list<Part> parts_;
  std::atomic<bool> is_finished_ = false;
};

// Their graph tasks' callbacks own the passes.
struct Watched {
  int task = -1;
  const execute::Device* device = nullptr;
  std::weak_ptr<Pass> pass;
};
// The one that this thread has last worked on.
thread_local Watched latest;

}  // namespace

trace::ThreadId users_thread() {
  const trace::ThreadId own = id_of(at::RecordFunction::currentThreadId());
  if (autograd::get_current_graph_task_id() < 0) return own;
  const auto node = autograd::get_current_node();
  if (node && id_of(node->thread_id()) != own) return id_of(node->thread_id());
  // A final callback has no node, and a recomputed block has nodes that this thread made.
  const auto pass = latest.pass.lock();
  return pass ? pass->thread() : own;
}

bool watch_backward(execute::Device& device) {
  const int task = autograd::get_current_graph_task_id();
  const auto is_current = [&](const Watched& one) {
    return one.task == task && one.device == &device;
  };
  if (task < 0 || is_current(latest)) return false;
  // A task may run on several threads. None adds to a gradient while the first saves them.
  static auto& mutex = *new std::mutex;
  static auto& all = *new std::vector<Watched>;
  const std::lock_guard lock(mutex);
  std::erase_if(all, [](const Watched& one) { return one.pass.expired(); });
  if (const auto found = std::ranges::find_if(all, is_current); found != all.end()) {
    latest = *found;
    return false;
  }

  const auto node = autograd::get_current_node();
  std::shared_ptr<Pass> pass = latest.pass.lock();
  const bool is_nested = pass && pass->is_under_way_on(device) &&
                         pass->thread() == trace::context.thread && node &&
                         node->thread_id() == at::RecordFunction::currentThreadId();
  if (!is_nested) pass = std::make_shared<Pass>(device, trace::context.thread);
  latest = all.emplace_back(task, &device, pass);
  pass->save_gradients();

  autograd::Engine::get_default_engine().queue_callback([&device, pass, is_nested] {
    {
      RECORD_FUNCTION("tpu: end of backward", c10::ArrayRef<const c10::IValue>());
      with_torch_errors([&] { device.flush(trace::Cut::backward); });
    }
    // After the callbacks of DDP and FSDP, which would be left broken if they were skipped.
    if (!is_nested)
      autograd::Engine::get_default_engine().queue_callback([pass] { pass->finish(); });
  });
  return !is_nested;
}

}  // namespace systole::aten

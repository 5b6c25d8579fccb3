#include "distributed/backend.h"

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "distributed/operations.h"
#include "distributed/sparse.h"

namespace systole::distributed {
namespace {

using Lists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

template <class T>
const T& only(const std::vector<T>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "tpu_dist takes one tensor from each process, but got ",
                    items.size());
  return items[0];
}

// As with NCCL, `wait` and the future only order later ops after the collectives. They block the
// host where the results come through it, or where a timeout is given.
class Work final : public c10d::Work {
 public:
  Work(std::vector<OperationPtr> operations, Tensors outputs, Lists lists = {})
      : operations_(std::move(operations)),
        outputs_(std::move(outputs)),
        lists_(std::move(lists)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    for (const OperationPtr& operation : operations_)
      timeout > kNoTimeout ? operation->wait(timeout) : operation->deliver();
    return true;
  }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }
  bool isCompleted() override { return std::ranges::all_of(operations_, &Operation::finished); }
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override {
    for (const OperationPtr& operation : operations_) {
      const CollectiveCall& call = operation->call();
      if (call.done.is_set() && call.error) return std::make_exception_ptr(*call.error);
    }
    return nullptr;
  }
  Tensors result() override {
    wait(kNoTimeout);
    return outputs_;
  }
  uint64_t getSequencenumber() const override {
    return operations_.empty() ? 0 : operations_.back()->call().arrival.sequence;
  }

  // It is complete from the start. Its callbacks record ops, and if another thread ran them, the
  // programs would differ from step to step.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const c10::IValue value = lists_.size() > 1 ? c10::IValue(lists_) : c10::IValue(outputs_);
    auto future = c10::make_intrusive<c10::ivalue::Future>(value.type());
    try {
      wait(kNoTimeout);
      future->markCompleted(value);
    } catch (const c10::DistBackendError& error) {
      future->setError(std::make_exception_ptr(std::runtime_error(error.what_without_backtrace())));
    }
    return future;
  }

 private:
  const std::vector<OperationPtr> operations_;
  const Tensors outputs_;
  // The same tensors by rank, where Gloo's future would hold them so.
  const Lists lists_;
};

class Backend final : public c10d::Backend {
 public:
  Backend(Membership membership, std::unique_ptr<Transport> transport, Duration timeout,
          bool is_world)
      : c10d::Backend(membership.position, static_cast<int>(membership.ranks.size())),
        group_(std::make_shared<Group>(std::move(membership), std::move(transport), timeout)),
        is_world_(is_world) {}

  const std::string getBackendName() const override { return "tpu_dist"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), group_->timeout());
  }
  void setTimeout(Duration timeout) override { group_->set_timeout(timeout); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return group_->sequence_number(); }
  c10d::ErrorType getError() override {
    return group_->failure() ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
  }
  void waitForPendingWorks() override { group_->drain(); }
  void shutdown() override {
    group_->drain();
    if (is_world_) group_->membership().watchdog->leave("");
  }
  void abort() override {
    const Membership& membership = group_->membership();
    membership.watchdog->fail(membership.group, concat("tpu_dist: rank ", membership.world_rank(),
                                                       " aborted group ", membership.group));
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (only(tensors).is_sparse()) {
      all_reduce_sparse(with(options), tensors[0], options.reduceOp);
      return work({}, tensors);
    }
    return work({all_reduce(with(options), only(tensors), options.reduceOp)}, tensors);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return work(
        {distributed::reduce(with(options), only(tensors), options.reduceOp, options.rootRank)},
        tensors);
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return work({distributed::broadcast(with(options), only(tensors), options.rootRank)}, tensors);
  }
  WorkPtr allgather(Lists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return work({all_gather(with(options), only(outputs), only(inputs))}, only(outputs));
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return work({all_gather(with(options), output, input)}, {output});
  }
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return work(
        {distributed::reduce_scatter(with(options), only(outputs), only(inputs), options.reduceOp)},
        outputs);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return work({distributed::reduce_scatter(with(options), output, input, options.reduceOp)},
                {output});
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Dims& output_rows, Dims& input_rows,
                        const c10d::AllToAllOptions& options) override {
    return work({all_to_all(with(options), output, input, output_rows, input_rows)}, {output});
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return work({all_to_all(with(options), outputs, inputs)}, outputs);
  }
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const Tensors parts = outputs.empty() ? Tensors() : only(outputs);
    return work({distributed::gather(with(options), parts, only(inputs), options.rootRank)}, parts);
  }
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    const Tensors parts = inputs.empty() ? Tensors() : only(inputs);
    return work({distributed::scatter(with(options), only(outputs), parts, options.rootRank)},
                outputs);
  }
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return work({group_->barrier(options.timeout)}, {});
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return for_each(tensors, tensors, [&](size_t i) {
      return all_reduce(with(options), tensors[i], options.reduceOp);
    });
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return for_each(outputs, inputs,
                    [&](size_t i) { return all_gather(with(options), outputs[i], inputs[i]); });
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return for_each(outputs, inputs, [&](size_t i) {
      return distributed::reduce_scatter(with(options), outputs[i], inputs[i], options.reduceOp);
    });
  }
  // Its lists go by rank.
  WorkPtr allgather_coalesced(Lists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    Lists by_input(inputs.size());
    for (const Tensors& list : outputs) {
      check_pairs(list, inputs);
      for (size_t i = 0; i < inputs.size(); ++i) by_input[i].push_back(list[i]);
    }
    std::vector<OperationPtr> operations;
    for (size_t i = 0; i < inputs.size(); ++i)
      operations.push_back(all_gather(with(options), by_input[i], inputs[i]));
    Tensors all;
    for (const Tensors& list : outputs) std::ranges::copy(list, std::back_inserter(all));
    return work(std::move(operations), std::move(all), outputs);
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return post({only(tensors), peer, tag, /*outgoing=*/true});
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return post({only(tensors), peer, tag, /*outgoing=*/false});
  }
  WorkPtr recvAnysource(Tensors& /*tensors*/, int /*tag*/) override {
    C10_THROW_ERROR(NotImplementedError,
                    "tpu_dist, like NCCL, cannot receive from any rank. Name the source");
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    Batch batch = std::exchange(batch_, std::nullopt).value_or(Batch());
    for (OperationPtr& operation : transfer({*group_, {}}, std::move(batch.messages)))
      batch.operations.push_back(std::move(operation));
    return c10::make_intrusive<Work>(std::move(batch.operations), std::move(batch.outputs));
  }

 private:
  struct Batch {
    std::vector<Message> messages;
    std::vector<OperationPtr> operations;
    Tensors outputs;
  };

  Context with(const auto& options) { return {*group_, options.timeout}; }

  WorkPtr work(std::vector<OperationPtr> operations, Tensors outputs, Lists by_rank = {}) {
    if (batch_) {
      std::ranges::copy(operations, std::back_inserter(batch_->operations));
      std::ranges::copy(outputs, std::back_inserter(batch_->outputs));
    }
    return c10::make_intrusive<Work>(std::move(operations), std::move(outputs), std::move(by_rank));
  }

  static void check_pairs(const Tensors& outputs, const Tensors& inputs) {
    TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "tpu_dist got ", outputs.size(),
                      " outputs for ", inputs.size(), " inputs");
  }

  WorkPtr for_each(const Tensors& outputs, const Tensors& inputs,
                   const std::function<OperationPtr(size_t)>& start) {
    check_pairs(outputs, inputs);
    std::vector<OperationPtr> operations;
    for (size_t i = 0; i < inputs.size(); ++i) operations.push_back(start(i));
    return work(std::move(operations), outputs);
  }

  WorkPtr post(const Message& message) {
    if (!batch_) return work(transfer({*group_, {}}, {message}), {message.tensor});
    batch_->messages.push_back(message);
    return work({}, {message.tensor});
  }

  const std::shared_ptr<Group> group_;
  const bool is_world_;
  std::optional<Batch> batch_;
};

class C10dStore final : public KeyValueStore {
 public:
  explicit C10dStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }
  bool has(const std::vector<std::string>& keys) override { return store_->check(keys); }
  std::vector<std::string> get(const std::vector<std::string>& keys) override {
    std::vector<std::string> values;
    for (const auto& bytes : store_->multiGet(keys))
      values.emplace_back(bytes.begin(), bytes.end());
    return values;
  }
  int64_t add(const std::string& key, int64_t amount) override { return store_->add(key, amount); }
  void erase(const std::string& key) override { store_->deleteKey(key); }

 private:
  const c10::intrusive_ptr<c10d::Store> store_;
};

// DDP warns unless the device has a timer. Timing its phases would cut the tape, so this does not.
struct NoTimer final : c10d::Timer {
  explicit NoTimer(c10::Device /*device*/) {}
  std::optional<int64_t> measureDifference(Event /*start*/, Event /*end*/) override {
    return std::nullopt;
  }
};
using c10d::RegistererTimerRegistry, c10d::TimerRegistry;
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kPrivateUse1, NoTimer)

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(Membership membership,
                                               std::unique_ptr<Transport> transport,
                                               Duration timeout, bool is_world) {
  return c10::make_intrusive<Backend>(std::move(membership), std::move(transport), timeout,
                                      is_world);
}

std::unique_ptr<KeyValueStore> adapt_store(c10::intrusive_ptr<c10d::Store> store) {
  return std::make_unique<C10dStore>(std::move(store));
}

}  // namespace systole::distributed

#include "distributed/work.h"

namespace systole::distributed {
namespace {

class Work final : public c10d::Work {
 public:
  Work(std::vector<OperationPtr> operations, Tensors outputs, std::vector<Tensors> lists)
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
  // The same tensors, if they go by rank.
  const std::vector<Tensors> lists_;
};

}  // namespace

WorkPtr make_work(std::vector<OperationPtr> operations, Tensors outputs) {
  return c10::make_intrusive<Work>(std::move(operations), std::move(outputs),
                                   std::vector<Tensors>());
}

WorkPtr make_work_by_rank(std::vector<OperationPtr> operations, const std::vector<Tensors>& lists) {
  Tensors outputs;
  for (const Tensors& list : lists) outputs.insert(outputs.end(), list.begin(), list.end());
  return c10::make_intrusive<Work>(std::move(operations), std::move(outputs), lists);
}

}  // namespace systole::distributed

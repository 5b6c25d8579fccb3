#pragma once

#include <functional>

#include "aten/device/storage.h"
#include "trace/capture.h"

namespace systole::aten {

using Tensors = std::vector<at::Tensor>;

// Equal for lists of tensors that one captured graph can take.
std::string layout_key(const Tensors& tensors, bool with_offsets);

// A run of ops that was recorded once, on placeholders, and is replayed as a single node.
class CapturedGraph {
 public:
  // `function` may use only its arguments and new tensors, all on one device. If it needs a value,
  // for the host or for a fallback, this throws and nothing has changed.
  CapturedGraph(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                c10::DeviceIndex device, bool with_offsets, bool with_collectives);

  // A graph with collectives is a program of its own, which all their ranks run. If they do not
  // agree on it, this does nothing and returns nothing.
  std::optional<Tensors> operator()(const Tensors& inputs) const;
  // A function from all the inputs to all the results, in their logical shapes. It cannot raise, so
  // where a check fails, its results are all NaN or the largest integer.
  static std::string text_of(const std::function<Tensors(const Tensors&)>& function,
                             const Tensors& inputs);

 private:
  // An input of the graph, or an array that the graph itself uploaded.
  struct Operand {
    int input;
    trace::ArrayPtr constant;
  };
  struct NewStorage {
    size_t bytes;
    int result;  // -1 if nothing was written to it.
  };
  struct Output {
    // The input whose storage it views, or ~n for the n-th new storage.
    int storage;
    caffe2::TypeMeta dtype;
    Dims sizes, strides;
    int64_t offset_bytes;
    bool is_conj, is_neg;
  };
  struct Write {
    int input, result;
  };

  std::vector<trace::Slot> read_operands(Recording& recording, const Tensors& inputs) const;
  trace::Slot record(Recording& recording, std::span<const trace::Slot> operands,
                     std::span<const int32_t> words) const;
  void keep_results(Recording& recording, trace::Slot first, const Tensors& inputs,
                    const std::vector<c10::Storage>& storages) const;
  bool run_with_peers(const Tensors& inputs, const std::vector<c10::Storage>& storages) const;

  execute::Device& device_;
  hlo::FragmentPtr fragment_;
  // Both are null unless it has collectives.
  std::shared_ptr<trace::GraphCollectives> collectives_;
  hlo::FragmentPtr relay_;
  int64_t node_count_ = 0;
  bool may_never_end_ = false;
  std::vector<Operand> operands_;
  std::vector<int32_t> words_;
  std::vector<trace::RandomWord> random_words_;
  std::vector<std::function<void()>> warnings_;
  std::vector<NewStorage> storages_;
  std::vector<Output> outputs_;
  std::vector<Write> writes_;
};

}  // namespace systole::aten

// nn.RNN, nn.GRU and nn.LSTM, and the packing of their sequences. PyTorch's own kernels call ops
// for each step, so that each new length would be a new program. They still get all that is
// irregular, since they have the error messages.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <numeric>

#include "aten/device/common.h"
#include "aten/host_ops/recurrence.h"

namespace systole::aten {
namespace {

using torch::jit::Stack;
using Tensors = std::vector<at::Tensor>;

// The numbers in a list of lengths or of batch sizes. Empty unless they are positive and descend.
Dims descending_counts(const at::Tensor& list) {
  if (!list.is_cpu() || list.dim() != 1 || list.scalar_type() != at::kLong || list.numel() == 0 ||
      list.key_set().has(c10::DispatchKey::Python) || needs_plain_ops(list)) {
    return {};
  }
  const auto numbers = list.accessor<const int64_t, 1>();
  Dims counts;
  for (int64_t i = 0; i < numbers.size(0); ++i) counts.push_back(numbers[i]);
  const bool valid =
      counts.back() > 0 && counts[0] <= INT32_MAX && std::ranges::is_sorted(counts, std::greater());
  return valid ? counts : Dims{};
}

int64_t total(const Dims& counts) { return std::reduce(counts.begin(), counts.end()); }

// Turns the sequences' lengths into the steps' batch sizes, and those back into the lengths.
Dims counted_across(const Dims& counts) {
  Dims across(counts[0]);
  for (int64_t count : counts) ++across[count - 1];
  std::partial_sum(across.rbegin(), across.rend(), across.rbegin());
  return across;
}

at::Tensor on_device_of(const at::Tensor& like, const Dims& numbers) {
  return at::tensor(numbers, at::kLong).to(at::kInt).to(like.device());
}

// The indices of the packed rows in the padded tensor.
c10::List<std::optional<at::Tensor>> places_of_rows(const at::Tensor& like, const Dims& batch_sizes,
                                                    bool batch_first) {
  Dims steps, sequences;
  for (int64_t step = 0; step < std::ssize(batch_sizes); ++step) {
    for (int64_t sequence = 0; sequence < batch_sizes[step]; ++sequence) {
      steps.push_back(step);
      sequences.push_back(sequence);
    }
  }
  if (batch_first) std::swap(steps, sequences);
  return c10::List<std::optional<at::Tensor>>(
      {on_device_of(like, steps), on_device_of(like, sequences)});
}

void pack(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  const at::Tensor input = arguments[0].toTensor();
  const Dims lengths = descending_counts(arguments[1].toTensor());
  const bool batch_first = arguments[2].toBool();
  if (lengths.empty() || input.dim() < 2 || input.sym_numel() == 0 ||
      input.sym_size(batch_first ? 0 : 1) != std::ssize(lengths) ||
      input.sym_size(batch_first ? 1 : 0) < lengths[0]) {
    return op.callBoxedForDispatchKey(keys.has(c10::DispatchKey::AutogradPrivateUse1)
                                          ? c10::DispatchKey::Autograd
                                          : c10::DispatchKey::CompositeExplicitAutograd,
                                      *stack);
  }
  const Dims batch_sizes = counted_across(lengths);
  torch::jit::drop(*stack, 3);
  torch::jit::push(*stack, input.index(places_of_rows(input, batch_sizes, batch_first)),
                   at::tensor(batch_sizes, at::kLong));
}

void unpack(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 5);
  const at::Tensor data = arguments[0].toTensor();
  const Dims batch_sizes = descending_counts(arguments[1].toTensor());
  const bool batch_first = arguments[2].toBool();
  const c10::Scalar fill = arguments[3].toScalar();
  const int64_t length = arguments[4].toInt() > 0 ? arguments[4].toInt() : std::ssize(batch_sizes);
  if (batch_sizes.empty() || data.dim() == 0 || data.sym_size(0) != total(batch_sizes) ||
      length < std::ssize(batch_sizes) || needs_plain_ops(data)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
  std::vector<c10::SymInt> sizes = data.sym_sizes().vec();
  sizes[0] = batch_sizes[0];
  sizes.emplace(sizes.begin(), length);
  at::Tensor padded = data.new_full_symint(sizes, fill);
  padded.index_put_(places_of_rows(data, batch_sizes, false), data);
  torch::jit::drop(*stack, 5);
  torch::jit::push(*stack, batch_first ? padded.transpose(0, 1) : padded,
                   at::tensor(counted_across(batch_sizes), at::kLong));
}

// The arguments of `lstm`, `gru`, `rnn_tanh` or `rnn_relu`.
class Layers {
 public:
  Layers(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments)
      : kind_(base_of(schema.name())), input_(arguments[0].toTensor()) {
    const bool is_packed = schema.overload_name() == "data";
    if (is_packed) {
      batch_sizes_ = arguments[1].toTensor();
      // PyTorch's kernel would read it through its pointer.
      TORCH_CHECK(!on_tpu(batch_sizes_), schema.name(),
                  " needs batch_sizes on the CPU, but it is on tpu");
    }
    const auto rest = arguments.slice(is_packed ? 2 : 1);
    state_ = rest[0].isTensor() ? Tensors{rest[0].toTensor()} : rest[0].toTensorVector();
    weights_ = rest[1].toTensorVector();
    has_biases_ = rest[2].toBool();
    count_ = rest[3].toInt();
    dropout_ = rest[5].toBool() ? rest[4].toDouble() : 0;
    directions_ = rest[6].toBool() ? 2 : 1;
    batch_first_ = !is_packed && rest[7].toBool();

    // As with cuDNN, the state is cast too.
    if (!at::autocast::is_autocast_enabled(kTpu)) return;
    const auto cast = [](at::Tensor& x) {
      x = at::autocast::cached_cast(at::autocast::get_autocast_dtype(kTpu), x, kTpu);
    };
    cast(input_);
    std::ranges::for_each(state_, cast);
    std::ranges::for_each(weights_, cast);
  }

  bool is_regular() const {
    const auto is_plain = [&](const at::Tensor& x) {
      return x.defined() && x.device() == input_.device() && x.dtype() == input_.dtype() &&
             x.layout() == at::kStrided && x.sym_numel() > 0 && !needs_plain_ops(x);
    };
    const auto has_rank_3 = [](const at::Tensor& x) { return x.dim() == 3; };
    return !c10::impl::tls_is_dispatch_key_included(
               c10::DispatchKey::FuncTorchDynamicLayerBackMode) &&
           is_plain(input_) && std::ranges::all_of(state_, is_plain) &&
           std::ranges::all_of(weights_, is_plain) && input_.is_floating_point() &&
           input_.itemsize() > 1 && input_.dim() == (batch_sizes_.defined() ? 2 : 3) &&
           state_.size() == (kind_ == "lstm" ? 2 : 1) && std::ranges::all_of(state_, has_rank_3) &&
           state_fits() && weights_fit();
  }

  // Returns the outputs and then the last state.
  Tensors run() const {
    Recurrence recurrence{kind_};
    if (batch_sizes_.defined()) {
      recurrence.batch_sizes = batch_sizes_.contiguous();
      recurrence.device_batch_sizes = batch_sizes_.to(at::kInt).to(input_.device());
    }
    at::Tensor sequence = batch_first_ ? input_.transpose(0, 1) : input_;
    std::vector<Tensors> last(state_.size());
    for (int64_t layer = 0; layer < count_; ++layer) {
      if (layer > 0 && dropout_ != 0) sequence = at::dropout(sequence, dropout_, true);
      sequence = sequence.contiguous();
      Tensors outputs;
      for (int64_t direction = 0; direction < directions_; ++direction) {
        recurrence.reverse = direction == 1;
        const Tensors results = run_one(recurrence, layer * directions_ + direction, sequence);
        for (size_t i = 0; i < last.size(); ++i) last[i].push_back(results[i]);
        outputs.push_back(results.back());
      }
      sequence = directions_ == 1 ? outputs[0] : at::cat(outputs, -1);
    }
    Tensors results{batch_first_ ? sequence.transpose(0, 1) : sequence};
    for (const Tensors& part : last) results.push_back(at::stack(part));
    return results;
  }

 private:
  static std::string base_of(const std::string& name) { return name.substr(name.rfind(':') + 1); }

  bool has_projections() const { return state_[0].sym_size(2) != state_.back().sym_size(2); }
  int64_t weights_each() const { return (has_biases_ ? 4 : 2) + (has_projections() ? 1 : 0); }

  bool state_fits() const {
    c10::SymInt batch = input_.sym_size(batch_first_ ? 0 : 1);
    if (batch_sizes_.defined()) {
      const Dims sizes = descending_counts(batch_sizes_);
      if (sizes.empty() || input_.sym_size(0) != total(sizes)) return false;
      batch = sizes[0];
    }
    return std::ranges::all_of(state_, [&](const at::Tensor& part) {
      return part.sym_size(0) == count_ * directions_ && part.sym_size(1) == batch;
    });
  }

  bool weights_fit() const {
    if (std::ssize(weights_) != count_ * directions_ * weights_each()) return false;
    const c10::SymInt output = state_[0].sym_size(2), width = state_.back().sym_size(2);
    const c10::SymInt gates = width * (kind_ == "lstm" ? 4 : kind_ == "gru" ? 3 : 1);
    auto next = weights_.begin();
    const auto next_is = [&](c10::SymIntArrayRef sizes) { return (next++)->sym_sizes() == sizes; };
    for (int64_t i = 0; i < count_ * directions_; ++i) {
      const c10::SymInt features = i < directions_ ? input_.sym_size(-1) : output * directions_;
      if (!next_is({gates, features}) || !next_is({gates, output}) ||
          (has_biases_ && !(next_is({gates}) && next_is({gates}))) ||
          (has_projections() && !next_is({output, width}))) {
        return false;
      }
    }
    return true;
  }

  Tensors run_one(const Recurrence& recurrence, int64_t index, const at::Tensor& sequence) const {
    const auto own = at::TensorList(weights_).slice(index * weights_each(), weights_each());
    const at::Tensor none;
    return recurrence({sequence, state_[0][index], state_.size() > 1 ? state_[1][index] : none,
                       own[0], own[1], has_biases_ ? own[2] : none, has_biases_ ? own[3] : none,
                       has_projections() ? own.back() : none});
  }

  std::string kind_;
  at::Tensor input_, batch_sizes_;
  Tensors state_, weights_;
  bool has_biases_, batch_first_;
  int64_t count_, directions_;
  double dropout_;
};

void run_layers(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const Layers layers(op.schema(), torch::jit::last(*stack, count));
  if (!layers.is_regular())
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  torch::jit::drop(*stack, count);
  for (const at::Tensor& result : layers.run()) stack->emplace_back(result);
}

void implement(torch::Library& library) {
  using torch::CppFunction;
  for (const char* name : {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input",
                           "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"}) {
    library.impl(name, CppFunction::makeFromBoxedFunction<run_layers>());
  }
  library.impl("_pack_padded_sequence", CppFunction::makeFromBoxedFunction<pack>());
  library.impl("_pad_packed_sequence", CppFunction::makeFromBoxedFunction<unpack>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { implement(m); }
// Autograd has to see the parts of these ops.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { implement(m); }

}  // namespace
}  // namespace systole::aten

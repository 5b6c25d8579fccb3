#include "aten/dispatch/capture.h"

#include <c10/core/DefaultDtype.h>

#include <numeric>
#include <unordered_map>

#include "aten/dispatch/session.h"
#include "aten/dispatch/warnings.h"
#include "compile/program.h"
#include "hlo/elementwise.h"
#include "hlo/inlining.h"
#include "trace/open_ended.h"
#include "trace/relay.h"

namespace systole::aten {
namespace {

using trace::Slot;

const trace::Op& compiled_graph() {
  static const auto& op = *new trace::Op("a compiled graph");
  return op;
}

const trace::Op& collectives_of_graph() {
  static const auto& op = *new trace::Op("c10d::a compiled graph's collectives");
  return op;
}

int64_t offset_bytes(const at::Tensor& tensor) {
  return tensor.storage_offset() * tensor.element_size();
}

// Where a check fails, each result becomes NaN or the largest integer.
hlo::Fragment marking_failures(hlo::Fragment fragment) {
  if (fragment.checks.empty()) return fragment;
  const auto marked = [count = fragment.results.size()](hlo::Values values) {
    hlo::Value failed = hlo::scalar(pred, 0);
    for (size_t i = count; i < values.size(); ++i) failed = failed | (values[i] != hlo::kPassed);
    values.resize(count);
    for (hlo::Value& value : values) {
      const DType dtype = value.dtype();
      value = hlo::select(
          failed, is_inexact(dtype) ? hlo::scalar(dtype, hlo::kNaN) : hlo::highest(dtype), value);
    }
    return values;
  };
  const hlo::Ids results = fragment.function.body.results;
  fragment.function.body.results = hlo::inline_formula(fragment.function, results, marked);
  return fragment;
}

}  // namespace

std::string layout_key(const Tensors& tensors, bool with_offsets) {
  auto key = OpKey::of(c10::get_default_dtype_as_scalartype(),
                       reinterpret_cast<intptr_t>(&settings().lowered_for()));
  for (const at::Tensor& tensor : tensors) {
    key.add(tensor.scalar_type(), tensor.is_conj(), tensor.is_neg(),
            with_offsets ? tensor.storage_offset() : 0, tensor.dim(), tensor.sizes(),
            tensor.strides());
  }
  return {reinterpret_cast<const char*>(key.view().data()), key.view().size_bytes()};
}

CapturedGraph::CapturedGraph(const std::function<Tensors(const Tensors&)>& function,
                             const Tensors& inputs, c10::DeviceIndex device, bool with_offsets,
                             bool with_collectives)
    : device_(device_at(device)) {
  std::vector<bool> exact(inputs.size());
  std::unique_ptr<Session> attempt;
  const auto run = [&] {
    attempt = nullptr;
    attempt = std::make_unique<Session>(device_, inputs, with_offsets, exact);
    attempt->takes_collectives = with_collectives;
    return function(attempt->placeholders);
  };
  Tensors outputs = run();
  // A result that views an input has to be made from that input's true strides.
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& stand_in = attempt->placeholders[i];
    exact[i] = stand_in.strides() != inputs[i].strides() &&
               std::ranges::any_of(
                   outputs, [&](const at::Tensor& output) { return output.is_alias_of(stand_in); });
  }
  if (exact != std::vector<bool>(inputs.size())) outputs = run();
  Session& session = *attempt;

  std::vector<Slot> results;
  const auto add_result = [&](Slot slot) {
    results.push_back(slot);
    return static_cast<int>(results.size()) - 1;
  };
  std::unordered_map<const c10::StorageImpl*, int> storage_numbers;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    const at::Tensor& tensor = session.placeholders[i];
    storage_numbers.emplace(tensor.storage().unsafeGetStorageImpl(), i);
    if (session.has_written(i)) {
      writes_.push_back({i, add_result(session.value_of(tensor))});
    }
  }
  for (const at::Tensor& tensor : outputs) {
    TORCH_CHECK(tensor.device() == torch_device(device_), "a result is on ", tensor.device());
    const c10::Storage& storage = tensor.storage();
    const auto [entry, is_new] = storage_numbers.emplace(storage.unsafeGetStorageImpl(),
                                                         ~static_cast<int>(storages_.size()));
    if (is_new) {
      const trace::ArrayPtr array =
          storage.nbytes() > 0 ? Allocation::containing(storage.data()).array : nullptr;
      storages_.push_back({storage.nbytes(), array ? add_result(session.tape.use(array)) : -1});
    }
    const int number = entry->second;
    outputs_.push_back(
        {number, tensor.dtype(), tensor.sizes().vec(), tensor.strides().vec(),
         offset_bytes(tensor) - (number >= 0 ? offset_bytes(session.placeholders[number]) : 0),
         tensor.is_conj(), tensor.is_neg()});
  }

  fragment_ = trace::merge(session.tape, results);
  collectives_ = session.collectives;
  if (collectives_) relay_ = trace::relay_after(*fragment_);
  node_count_ = std::ssize(session.tape.nodes());
  may_never_end_ = trace::may_never_end(session.tape);
  words_ = session.tape.words();
  random_words_ = session.random_words;
  warnings_ = std::move(session.warnings);
  for (const trace::ArrayPtr& array : session.tape.inputs()) {
    const auto input = static_cast<int>(operands_.size());
    const bool given = input < std::ssize(inputs) && inputs[input].numel() > 0;
    const bool is_constant = !given && session.is_constant(*array);
    // An input with no elements still needs an array in its place.
    operands_.push_back(given ? Operand{input}
                              : Operand{-1, is_constant ? array : device_.upload(array->type, "")});
  }
}

std::vector<Slot> CapturedGraph::read_operands(Recording& recording, const Tensors& inputs) const {
  std::vector<Slot> slots;
  for (const Operand& operand : operands_) {
    slots.push_back(operand.constant ? recording.tape().use(operand.constant)
                                     : read(recording, inputs.at(operand.input)));
  }
  return slots;
}

Slot CapturedGraph::record(Recording& recording, std::span<const Slot> operands,
                           std::span<const int32_t> words) const {
  const trace::Op& op = may_never_end_ ? trace::looping_graph_op() : compiled_graph();
  return recording.record(op, fragment_, operands, words, precision_for(*fragment_), node_count_);
}

void CapturedGraph::keep_results(Recording& recording, Slot first, const Tensors& inputs,
                                 const std::vector<c10::Storage>& storages) const {
  for (const Write& change : writes_) write(recording, inputs[change.input], first + change.result);
  for (size_t i = 0; i < storages.size(); ++i) {
    if (storages_[i].result < 0) continue;
    Allocation::containing(storages[i].data()).array =
        recording.tape().array(first + storages_[i].result);
  }
}

// It is recorded on an empty tape and cut off under one lock, so that no other op gets into its
// program, whatever this rank or another thread does around it.
bool CapturedGraph::run_with_peers(const Tensors& inputs,
                                   const std::vector<c10::Storage>& storages) const {
  // Inside `spmd_safe` its collectives join the open tape one by one.
  if (trace::context.capture != nullptr || trace::spmd_depths.at(device_.index()) > 0 ||
      fragment_->results.empty())
    return false;
  for (bool has_asked = false;;) {
    device_.flush(trace::Cut::collective);
    Recording recording(device_);
    if (!recording.tape().empty()) continue;
    const std::vector<Slot> operands = read_operands(recording, inputs);
    auto key = CacheKey::of(fragment_->digest, precision_for(*fragment_), operands);
    recording.tape().add_nodes_to(key);
    const uint64_t fingerprint = KeyHash()(key.view());
    trace::RendezvousPtr rendezvous = collectives_->start(fingerprint);
    if (!rendezvous) {
      recording.unlock();
      if (std::exchange(has_asked, true) || !collectives_->agree_on(fingerprint)) return false;
      continue;
    }
    std::vector<Slot> results(fragment_->results.size());
    std::iota(results.begin(), results.end(),
              record(recording, operands, with_fresh_keys(words_, random_words_, device_)));
    const trace::Role role{collectives_->world_rank(), /*gives=*/true, /*takes=*/true};
    keep_results(recording, recording.record(collectives_of_graph(), relay_, results, role.words()),
                 inputs, storages);
    recording.tape().set_rendezvous(std::move(rendezvous));
    recording.flush(trace::Cut::collective);
    return true;
  }
}

std::optional<Tensors> CapturedGraph::operator()(const Tensors& inputs) const {
  for (const Warning& warning : warnings_) warn(warning);
  const OpScope scope;
  std::vector<c10::Storage> storages;
  for (const NewStorage& storage : storages_) {
    const auto dims = storage.result < 0
                          ? c10::IntArrayRef()
                          : c10::IntArrayRef(fragment_->results[storage.result]->dims);
    storages.push_back(make_storage(device_, storage.bytes, dims));
  }
  const bool has_run = with_torch_errors([&] {
    if (collectives_) return run_with_peers(inputs, storages);
    const std::vector<int32_t> words = with_fresh_keys(words_, random_words_, device_);
    Recording recording(device_);
    const Slot first = record(recording, read_operands(recording, inputs), words);
    pass_on_random_words(random_words_);
    keep_results(recording, first, inputs, storages);
    return true;
  });
  if (!has_run) return std::nullopt;

  Tensors outputs;
  for (const Output& output : outputs_) {
    const bool is_view = output.storage >= 0;
    const at::Tensor& tensor = outputs.emplace_back(make_tensor(
        is_view ? inputs[output.storage].storage() : storages[~output.storage], output.dtype));
    const int64_t offset =
        output.offset_bytes + (is_view ? offset_bytes(inputs[output.storage]) : 0);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(output.sizes, output.strides,
                                                        offset / tensor.element_size());
    if (output.is_conj) tensor._set_conj(true);
    if (output.is_neg) tensor._set_neg(true);
  }
  scope.finish(device_);
  return outputs;
}

std::string CapturedGraph::text_of(const std::function<Tensors(const Tensors&)>& function,
                                   const Tensors& inputs) {
  execute::Device& device = device_at(-1);
  Session session(device, inputs, false, std::vector<bool>(inputs.size()));
  std::vector<Slot> results;
  for (const at::Tensor& output : function(session.placeholders)) {
    TORCH_CHECK_NOT_IMPLEMENTED(on_tpu(output) && output.numel() > 0,
                                "only results with elements can be exported");
    results.push_back(session.value_of(output));
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      session.random_words.empty(),
      "a random op cannot be exported. Call eval() on the model, or pass the noise in");
  TORCH_CHECK_NOT_IMPLEMENTED(session.tape.inputs().size() == inputs.size(),
                              "a tensor from the host cannot be exported. Make it a buffer");
  for (const Warning& warning : session.warnings) warning();
  const hlo::Fragment whole = marking_failures(*trace::merge(session.tape, results));
  return compile::standalone_text(whole, session.tape.words(), precision_for(whole),
                                  settings().lowered_for());
}

}  // namespace systole::aten

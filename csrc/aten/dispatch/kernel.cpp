#include "aten/dispatch/kernel.h"

#include <ATen/MemoryOverlap.h>

#include "aten/device/generator.h"
#include "aten/device/running_state.h"
#include "aten/device/storage.h"
#include "aten/dispatch/debug.h"
#include "aten/dispatch/fallback.h"
#include "aten/dispatch/plan.h"
#include "aten/host_ops/indices.h"
#include "trace/capture.h"

namespace systole::aten {
namespace {

using Outputs = c10::SmallVector<at::Tensor, 4>;

Outputs prepare_outputs(const Plan& plan, const Call& call) {
  const Signature& signature = call.signature;
  Outputs outputs;
  for (const Plan::Output& output : plan.outputs) {
    if (!signature.destinations.empty()) {
      const at::Tensor& tensor =
          outputs.emplace_back(call.arguments[signature.destinations[outputs.size()]].toTensor());
      if (output.defined && signature.resizes_destinations &&
          tensor.sizes() != c10::IntArrayRef(output.sizes)) {
        resize_out(signature.op.name, tensor, output.sizes);
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(output.sizes, output.strides);
      }
    } else if (output.defined) {
      outputs.push_back(
          make_tensor(*call.device, output.dtype, output.sizes, output.strides, output.bytes));
    } else {
      outputs.emplace_back();
    }
  }
  return outputs;
}

// An `out` that is resized while it is also an operand would be read in its new shape.
void check_not_resizing_operand(const Plan& plan, const Call& call) {
  for (size_t i = 0; i < call.signature.destinations.size(); ++i) {
    const at::Tensor& out = call.arguments[call.signature.destinations[i]].toTensor();
    if (!plan.outputs[i].defined || out.sizes() == c10::IntArrayRef(plan.outputs[i].sizes))
      continue;
    for (int operand : plan.reads) {
      TORCH_CHECK(!call.operands[operand]->toTensor().is_same(out), "output with shape ",
                  out.sizes(), " doesn't match the broadcast shape ",
                  c10::IntArrayRef(plan.outputs[i].sizes));
    }
  }
}

void note_random_words(const Plan& plan, size_t position, std::vector<trace::RandomWord>& words) {
  bool first = true;
  for (const lowering::HostScalar& scalar : plan.scalars) {
    if (const int source = scalar.sources[0]; source < 0) {
      words.push_back({position, source == lowering::HostScalar::kRandomLow ? 0 : 32,
                       std::exchange(first, false)});
    }
    position += hlo::word_count(scalar.dtype);
  }
}

// With no outputs, nothing is written, and only the op's checks are left to run.
void record(const Plan& plan, const Call& call, std::span<const int32_t> words,
            const Outputs* outputs) {
  const hlo::Precision precision = precision_for(*plan.fragment);
  const bool watch_nan =
      settings().mode == trace::Mode::debug && settings().check_nan && !has_nan_number(call);
  Recording recording(*call.device);
  c10::SmallVector<trace::Slot, 8> inputs;
  for (int operand : plan.reads)
    inputs.push_back(read(recording, call.operands[operand]->toTensor()));
  const trace::Slot first =
      recording.record(call.signature.op, plan.fragment, inputs, words, precision);
  if (plan.is_random && trace::context.capture != nullptr) {
    note_random_words(plan, recording.tape().nodes().back().first_word,
                      trace::context.capture->random_words);
  }
  if (outputs == nullptr) return;
  if (watch_nan) record_nan_check(recording, call.signature.op, *plan.fragment, inputs, first);

  for (const Plan::Update& update : plan.updates)
    write(recording, call.operands[update.operand]->toTensor(), first + update.result);
  for (size_t i = 0; i < outputs->size(); ++i) {
    const at::Tensor& output = (*outputs)[i];
    const int result = plan.outputs[i].result;
    if (result < 0) continue;
    if (call.signature.destinations.empty()) {
      Allocation::containing(output.storage().data()).array =
          recording.tape().array(first + result);
    } else {
      write(recording, output, first + result);
    }
  }
}

// As with CUDA, a CPU tensor can be filled from a 0-dim tensor on the device, which is fetched.
bool fetch_fill_value(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
  if (!arguments[0].isTensor() || !arguments[0].toTensor().is_cpu()) return false;
  const std::string& name = schema.name();
  const size_t position = name == "aten::fill_"              ? 1
                          : name == "aten::_index_put_impl_" ? 2
                          : name == "aten::index_fill_"      ? 3
                                                             : 0;
  c10::IValue& value = arguments[position];
  if (!value.isTensor() || !on_tpu(value.toTensor()) || value.toTensor().dim() > 0) return false;
  value = value.toTensor().cpu();
  return true;
}

template <class Function>
auto naming_op(const Signature& signature, const Function& function) {
  try {
    return function();
  } catch (c10::Error& error) {
    error.add_context(concat("in ", signature.op.name, " on tpu"));
    throw;
  }
}

void push_results(const Signature& signature, Outputs& outputs, torch::jit::Stack& stack) {
  torch::jit::drop(stack, signature.argument_count);
  for (size_t i = 0; i < signature.returns.size(); ++i) {
    switch (signature.returns[i]) {
      case Signature::Return::tensor:
        stack.emplace_back(std::move(outputs[i]));
        break;
      case Signature::Return::tensors:
        stack.emplace_back(c10::List<at::Tensor>(at::TensorList(outputs)));
        break;
      case Signature::Return::integer:
        stack.emplace_back(0);
        break;
    }
  }
}

}  // namespace

Kernel::Kernel(const c10::FunctionSchema& schema, const lowering::Lowering& lowering)
    : signature_(*new Signature(schema, lowering)),
      warning_rule_(warning_rule(schema)),
      fills_(schema.name() == "aten::fill_" || schema.name() == "aten::zero_") {
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    if (schema.arguments()[i].name().starts_with("running_"))
      running_state_.emplace_back(i, kMostRunningStateBytes);
  }
  // An embedding with a `max_norm` writes to its weight in forward.
  if (schema.name() == "aten::embedding_renorm_") running_state_.emplace_back(0, INT64_MAX);
}

// Values never overlap here, but a program that is wrong on other devices should raise here too.
void Kernel::check_overlap(const Call& call) const {
  if (fills_) return;
  const auto is_one_of = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, base_name(signature_.op.name)) != names.end();
  };
  // `x[mask] = value` is a masked_fill_ too.
  const auto fills_by_mask = [&] {
    return is_one_of({"masked_fill"}) || (is_one_of({"_index_put_impl"}) &&
                                          call.operands[1]->toTensor().scalar_type() == at::kBool);
  };
  for (size_t position : signature_.destinations) {
    const at::Tensor& destination = call.arguments[position].toTensor();
    if (at::has_internal_overlap(destination) == at::MemOverlap::Yes && !is_one_of({"threshold"})) {
      if (!is_one_of({"_index_put_impl", "masked_fill", "index_fill"}))
        at::assert_no_internal_overlap(destination);
      warn([&name = signature_.op.name] {
        TORCH_WARN("Use of ", name,
                   " on expanded tensors is deprecated. Please clone() the tensor first");
      });
    }
    for (size_t i = 0; i < call.operands.size(); ++i) {
      const c10::IValue* operand = call.operands[i];
      if (operand == &call.arguments[position] || !operand->isTensor()) continue;
      const at::Tensor& input = operand->toTensor();
      if (!on_tpu(input) || !input.is_alias_of(destination)) continue;
      if (i == 2 && (fills_by_mask() || is_one_of({"index_fill", "masked_scatter"}))) continue;
      const bool disjoint =
          is_one_of({"cat", "index", "index_select", "take"}) ||
          (i == 0 ? is_one_of({"gather"})
                  : is_one_of({"scatter", "scatter_add", "scatter_reduce", "put", "index_add",
                               "index_copy", "index_fill", "index_reduce", "_index_put_impl"}) &&
                        !fills_by_mask());
      if (disjoint) at::assert_no_overlap(destination, input);
      at::assert_no_partial_overlap(destination, input);
    }
  }
}

void Kernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                        torch::jit::Stack* stack) const {
  if (warning_rule_ != nullptr)
    warning_rule_(op.schema(), torch::jit::last(*stack, signature_.argument_count));
  const OpScope scope;
  const std::span arguments(stack->end() - static_cast<ptrdiff_t>(signature_.argument_count),
                            stack->end());
  if (!signature_.destinations.empty() && fetch_fill_value(op.schema(), arguments))
    return op.callBoxed(stack);
  if (signature_.indices_position) prepare_indices(arguments, *signature_.indices_position);
  const Call call(signature_, c10::ArrayRef<c10::IValue>(arguments.data(), arguments.size()));
  const std::shared_ptr<const Plan> plan = plan_for(call);
  check_overlap(call);
  // The CPU either computes what we cannot, or raises its own exception for invalid arguments.
  if (!plan->fragment) {
    naming_op(signature_, [&] { fall_back(op, *stack, plan->refusal, plan->is_broken); });
    return scope.finish(*call.device);
  }

  if (signature_.resizes_destinations) check_not_resizing_operand(*plan, call);
  const auto words = bind_scalars(*plan, call);
  Outputs outputs = naming_op(signature_, [&] { return prepare_outputs(*plan, call); });
  for (const auto& [position, most_bytes] : running_state_) {
    if (arguments[position].isTensor())
      mark_running_state(arguments[position].toTensor(), most_bytes);
  }
  with_torch_errors([&] {
    const bool writes = !signature_.destinations.empty() || !plan->updates.empty();
    if (writes && !plan->fragment->checks.empty() && settings().mode == trace::Mode::debug &&
        trace::context.capture == nullptr) {
      // The checks run first, so that an op which raises has written nothing.
      record(*plan, call, words, nullptr);
      call.device->flush(trace::Cut::op);
      call.device->synchronize();
    }
    if (!plan->fragment->results.empty() || !plan->fragment->checks.empty())
      record(*plan, call, words, &outputs);
  });
  scope.finish(*call.device);
  push_results(signature_, outputs, *stack);
}

torch::jit::Stack call_op(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return arguments;
}

}  // namespace systole::aten

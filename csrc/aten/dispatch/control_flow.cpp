#include "aten/dispatch/control_flow.h"

#include <ATen/ExpandUtils.h>

#include "aten/dispatch/session.h"
#include "aten/dispatch/warnings.h"
#include "target/target.h"
#include "trace/open_ended.h"

namespace systole::aten {
namespace {

trace::Types types_of(const Tensors& tensors) {
  trace::Types types;
  for (const at::Tensor& tensor : tensors)
    types.push_back({storage_dtype(tensor.scalar_type()), tensor.sizes().vec()});
  return types;
}

// Records what `compose` makes of the arguments' types. Its results are like those of the last
// body, but for the sequences of a scan.
Tensors record(const trace::Op& op, const std::vector<const CapturedBody*>& bodies,
               const Tensors& arguments,
               const std::function<trace::Closure(const trace::Types&)>& compose) {
  execute::Device& device = bodies[0]->device;
  int64_t node_count = 1;
  for (const CapturedBody* body : bodies) {
    for (const Warning& warning : body->warnings) warn(warning);
    node_count += body->node_count;
  }
  const OpScope scope;
  const trace::Closure closure = with_torch_errors([&] { return compose(types_of(arguments)); });
  Tensors results;
  for (const Type& type : closure.results) {
    const auto& [dtype, strides] = bodies.back()->results[results.size()];
    results.push_back(make_tensor(
        device, dtype, type.dims,
        strides.size() == type.dims.size() ? strides : row_major_strides(type.dims), type.bytes()));
  }
  const std::vector<int32_t> words = with_fresh_keys(closure.words, closure.random_words, device);

  with_torch_errors([&] {
    if (closure.fragment->results.empty() && closure.fragment->checks.empty()) return;
    Recording recording(device);
    std::vector<trace::Slot> operands;
    for (int position : closure.arguments) operands.push_back(read(recording, arguments[position]));
    for (const trace::ArrayPtr& constant : closure.constants)
      operands.push_back(recording.tape().use(constant));
    const bool has_while_loop = std::ranges::any_of(bodies, &CapturedBody::may_never_end);
    trace::Slot slot =
        recording.record(has_while_loop ? trace::while_loop_op() : op, closure.fragment, operands,
                         words, precision_for(*closure.fragment), node_count);
    pass_on_random_words(closure.random_words);
    for (const at::Tensor& result : results) {
      if (result.numel() > 0) write(recording, result, slot++);
    }
  });
  scope.finish(device);
  return results;
}

}  // namespace

CapturedBody::CapturedBody(const std::function<Tensors(const Tensors&)>& function,
                           const Tensors& inputs, c10::DeviceIndex index)
    : device(device_at(index)) {
  Session session(device, inputs, false, std::vector<bool>(inputs.size()));
  const Tensors outputs = function(session.placeholders);
  for (size_t i = 0; i < inputs.size(); ++i) writes = writes || session.has_written(i);
  std::vector<trace::Slot> slots;
  for (const at::Tensor& output : outputs) {
    TORCH_CHECK(output.device() == torch_device(device), "a result is on ", output.device());
    results.push_back(
        {output.scalar_type(), output.is_non_overlapping_and_dense()
                                   ? output.strides().vec()
                                   : at::infer_dense_strides(output.sizes(), output.strides())});
    if (output.numel() > 0) slots.push_back(session.value_of(output));
  }
  closure = trace::closure_of(session, inputs.size(), slots, types_of(outputs));
  for (trace::ArrayPtr& array : closure.constants) {
    if (!session.is_constant(*array)) array = device.upload(array->type, "");
  }
  warnings = std::move(session.warnings);
  may_never_end = trace::may_never_end(session.tape);
  node_count = std::ssize(session.tape.nodes());
}

Tensors cond(const CapturedBody& if_true, const CapturedBody& if_false, const Tensors& arguments) {
  static const auto& op = *new trace::Op("cond");
  return record(op, {&if_false, &if_true}, arguments, [&](const trace::Types& types) {
    return trace::cond(types, if_true.closure, if_false.closure);
  });
}

Tensors while_loop(const CapturedBody& test, const CapturedBody& body, const Tensors& arguments) {
  return record(trace::while_loop_op(), {&test, &body}, arguments, [&](const trace::Types& types) {
    return trace::while_loop(types, test.closure, body.closure);
  });
}

Tensors scan(const CapturedBody& body, const Tensors& arguments, size_t carried, size_t sliced,
             bool reverse) {
  static const auto& op = *new trace::Op("scan");
  return record(op, {&body}, arguments, [&](const trace::Types& types) {
    return trace::scan(types, carried, sliced, reverse, body.closure,
                       *settings().lowered_for().forms);
  });
}

}  // namespace systole::aten

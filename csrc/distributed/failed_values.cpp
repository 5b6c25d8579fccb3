#include "distributed/failed_values.h"

#include "aten/device/storage.h"

namespace systole::distributed {

trace::Failures failures_of(const at::Tensor& tensor) {
  const aten::Place place(tensor);
  execute::Device& device = *place.allocation.device;
  const trace::ArrayPtr array = [&] {
    aten::Recording recording(device);
    return aten::array_of(recording, tensor);
  }();
  aten::DeviceLock lock(device);
  if (array->is_pending()) lock.flush(trace::Cut::collective);
  lock.launches().wait(lock, array->launch);
  if (!lock.failures().has_failed(*array)) return {};
  return array->errors->failures_in(aten::view_span_of(tensor, place, *array->type));
}

void mark_if_failed(const at::Tensor& result, const CollectiveCall& call) {
  if (call.failure_code == 0) return;
  aten::Recording recording(aten::device_at(result.device().index()));
  trace::Failures failures = call.input_failures;
  failures.push_back(
      recording.failures().receive(call.failure_code, call.arrival.description, call.thread));
  aten::array_of(recording, result)->errors = std::make_shared<trace::ErrorState>(
      trace::ErrorState{.settled = true, .failures = std::move(failures)});
}

}  // namespace systole::distributed

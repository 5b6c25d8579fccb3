#include "distributed/failed_values.h"

#include "aten/device/storage.h"

namespace systole::distributed {

graph::Failures failures_of(const at::Tensor& tensor) {
  const aten::Place place(tensor);
  graph::Device& device = *place.allocation.device;
  const auto locked = [&](const auto& function) {
    aten::Recorder recorder(device);
    return function(recorder);
  };
  const graph::ArrayPtr array =
      locked([&](aten::Recorder& recorder) { return aten::array_of(recorder, tensor); });
  if (locked([&](const aten::Recorder&) { return !array->buffer && !array->verdict; }))
    device.flush(graph::Cut::collective);
  device.wait(locked([&](const aten::Recorder&) { return array->launch; }));
  return locked([&](const aten::Recorder& recorder) {
    return recorder.has_failed(*array)
               ? array->verdict->failures_in(aten::window_of(tensor, place, *array->type))
               : graph::Failures();
  });
}

void mark_if_failed(const at::Tensor& result, const Call& call) {
  if (call.failure_code == 0) return;
  aten::Recorder recorder(aten::device_at(result.device().index()));
  graph::Failures failures = call.input_failures;
  failures.push_back(
      recorder.failures().receive(call.failure_code, call.arrival.description, call.thread));
  aten::array_of(recorder, result)->verdict = std::make_shared<graph::Verdict>(
      graph::Verdict{.settled = true, .failures = std::move(failures)});
}

}  // namespace systole::distributed

#include "aten/device/donation.h"

#include "aten/device/mode.h"
#include "aten/device/storage.h"

namespace systole::aten {
namespace {

graph::ArrayPtr spent_array(hlo::TypePtr type, const std::string& name) {
  const Error error(ErrorKind::runtime, concat("this needs a tensor that was donated to ", name,
                                               ". Use the op's result, or pass it a clone()"));
  auto array = std::make_shared<graph::Array>(std::move(type));
  array->verdict = graph::failed_with(std::make_shared<graph::Failure>(error));
  return array;
}

}  // namespace

void run_donating(const std::string& name, const std::vector<at::Tensor>& donated,
                  const std::function<std::vector<at::Tensor>()>& op) {
  // Strict must not cut until the tensors have let go of their arrays.
  const OpScope scope;
  // The caller holds them too, so none is freed under the lock.
  std::vector<at::Tensor> heirs = op();
  if (heirs.empty()) return;
  graph::Device& device = device_at(heirs[0].device().index());
  std::erase_if(heirs, [](const at::Tensor& heir) { return heir.numel() == 0; });
  for (const at::Tensor& tensor : donated) {
    if (!on_tpu(tensor) || tensor.numel() == 0) continue;
    const Recorder recorder(device);
    const Place place(tensor);
    graph::ArrayPtr& array = place.allocation.array;
    if (!place.whole || !array) continue;
    const auto heir = std::ranges::find_if(heirs, [&](const at::Tensor& result) {
      return *Place(result).allocation.array->type == *array->type;
    });
    if (heir != heirs.end()) {
      const graph::ArrayPtr& result = Place(*heir).allocation.array;
      // The op is no longer on the tape if that was cut meanwhile.
      if (result->tape == array->tape) recorder.tape().overwrite(*array, result->slot);
      heirs.erase(heir);
    }
    array = spent_array(array->type, name);
  }
  scope.finish(device);
}

}  // namespace systole::aten

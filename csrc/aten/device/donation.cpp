#include "aten/device/donation.h"

#include "aten/device/op_scope.h"
#include "aten/device/storage.h"

namespace systole::aten {
namespace {

trace::ArrayPtr spent_array(hlo::TypePtr type, const std::string& name) {
  const Error error(ErrorKind::runtime, concat("this needs a tensor that was donated to ", name,
                                               ". Use the op's result, or pass it a clone()"));
  auto array = std::make_shared<trace::Array>(std::move(type));
  array->errors = trace::failed_with(std::make_shared<trace::Failure>(error));
  return array;
}

}  // namespace

void run_donating(const std::string& name, const std::vector<at::Tensor>& donated,
                  const std::function<std::vector<at::Tensor>()>& op) {
  // Strict must not cut until the tensors have let go of their arrays.
  const OpScope scope;
  // The caller holds them too, so none is freed under the lock.
  std::vector<at::Tensor> results = op();
  if (results.empty()) return;
  execute::Device& device = device_at(results[0].device().index());
  std::erase_if(results, [](const at::Tensor& successor) { return successor.numel() == 0; });
  for (const at::Tensor& tensor : donated) {
    if (!on_tpu(tensor) || tensor.numel() == 0) continue;
    const Recording recording(device);
    const Place place(tensor);
    trace::ArrayPtr& array = place.allocation.array;
    if (!place.whole || !array) continue;
    const auto successor = std::ranges::find_if(results, [&](const at::Tensor& result) {
      return *Place(result).allocation.array->type == *array->type;
    });
    if (successor != results.end()) {
      const trace::ArrayPtr& result = Place(*successor).allocation.array;
      // The op is no longer on the tape if that was cut meanwhile.
      if (result->tape == array->tape) recording.tape().overwrite(*array, result->slot);
      results.erase(successor);
    }
    array = spent_array(array->type, name);
  }
  scope.finish(device);
}

}  // namespace systole::aten

#pragma once

#include <list>

#include "aten/device/storage.h"
#include "execute/savepoint.h"

namespace systole::aten {

// Whether it is a plain tensor with elements on the device.
bool has_allocation(const at::Tensor& tensor);

// Waits for the tensors' storages, and raises the failure of any. Nothing is downloaded.
void raise_if_failed(const std::vector<at::Tensor>& tensors);

// The values that tensors had before a training step, to go back to if it fails. On the device
// this copies nothing. Tensors on the CPU, such as an optimizer's step counts, are copied.
class Snapshot {
 public:
  using Phase = execute::Savepoint::Phase;

  // `device` is validated even if none of the tensors is on it.
  Snapshot(Phase phase, const std::vector<at::Tensor>& tensors, execute::Device* device = nullptr);

  // Raises if the step has failed, or one of the tensors has, or one of `others`, which it has
  // made.
  void validate(const std::vector<at::Tensor>& others = {});
  void commit();
  void restore();

 private:
  struct Saved {
    at::Tensor tensor;
    // For an optimizer, which may give the tensor another storage: its `data` as it was.
    at::Tensor data;
    const void* address;
    const trace::Array* array;
  };
  struct OnDevice {
    OnDevice(execute::Device& device, Phase phase, std::vector<Saved> saved,
             const std::vector<trace::ArrayPtr>& arrays)
        : device(device), saved(std::move(saved)), savepoint(device, phase, arrays) {}

    bool has_replaced_any(const std::vector<at::Tensor>& others) const;

    execute::Device& device;
    std::vector<Saved> saved;
    execute::Savepoint savepoint;
  };

  const Phase phase_;
  std::list<OnDevice> devices_;
  std::vector<std::pair<at::Tensor, std::string>> on_host_;
  bool has_failed_ = false;
};

}  // namespace systole::aten

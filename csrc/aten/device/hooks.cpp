// What PyTorch asks of an accelerator outside any op. None of it opens the plugin.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "aten/device/generator.h"
#include "aten/device/pinned.h"
#include "aten/device/storage.h"

namespace systole::aten {
namespace {

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override {
    return execute::Runtime::if_open() != nullptr;
  }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(execute::Runtime::device_count());
  }
  c10::DeviceIndex getCurrentDevice() const override { return current_device_index(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    if (index < 0) return index;
    execute::check_device_index(index);
    return std::exchange(current_device_index(), index);
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  c10::Device getDeviceFromPtr(void* data) const override {
    return data == nullptr ? c10::Device(kTpu, current_device_index())
                           : torch_device(*Allocation::containing(data).device);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index);
  }
  bool isPinnedPtr(const void* data) const override { return pinned_block(data) != nullptr; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(*storage.unsafeGetStorageImpl(), bytes);
  }
};

[[maybe_unused]] const bool registered = [] {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::setHostAllocator(kTpu, &pinned_allocator());
  return true;
}();

}  // namespace
}  // namespace systole::aten

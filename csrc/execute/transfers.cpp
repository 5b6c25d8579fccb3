#include "execute/transfers.h"

namespace systole::execute {
namespace {

using observe::Direction;

void report(Direction direction, DeviceResources& device, int64_t bytes, observe::Time called,
            ArrayPtr array = nullptr) {
  notify(&observe::Listener::transferred,
         observe::Transferred{direction, device.index, bytes, called, std::move(array),
                              device.memory.allocated()});
}

}  // namespace

ArrayPtr upload(DeviceResources& device, hlo::TypePtr type, const void* data) {
  const observe::Time called = observe::now();
  auto array = std::make_shared<Array>(std::move(type));
  array->buffer = device.executor.upload(device.handle, *array->type, data);
  report(Direction::upload, device, array->type->bytes(), called, array);
  return array;
}

Download::Download(const Array& array, void* destination)
    : layout_(array.stored() != *array.type ? array.held : nullptr),
      destination_(static_cast<std::byte*>(destination)),
      padded_(layout_ ? layout_->stored.bytes() : 0),
      done_(array.buffer.download(array.stored(), layout_ ? padded_.data() : destination)) {}

void Download::finish() {
  done_.await();
  if (layout_) padding::unpad(*layout_, padded_.data(), destination_);
}

pjrt::Buffer repadded(DeviceResources& device, const Array& array,
                      const padding::LayoutPtr& layout) {
  observe::Time called = observe::now();
  // PJRT wants an address even for no bytes.
  std::vector<std::byte> bytes(array.type->bytes() + 1);
  Download(array, bytes.data()).finish();
  report(Direction::download, device, array.stored().bytes(), called);

  called = observe::now();
  const Type& type = layout ? layout->stored : *array.type;
  if (layout) {
    const auto dense = std::exchange(bytes, std::vector<std::byte>(type.bytes() + 1));
    padding::pad(*layout, dense.data(), bytes.data());
  }
  pjrt::Buffer buffer = device.executor.client.upload(device.handle, type, bytes.data());
  report(Direction::upload, device, type.bytes(), called);
  return buffer;
}

ArrayPtr copy(DeviceResources& from, const Array& array, DeviceResources& to) {
  const observe::Time called = observe::now();
  auto result = std::make_shared<Array>(array.type);
  result->layout = result->held = array.held;
  // PJRT has no copy within a chip.
  result->buffer = to.handle == from.handle ? repadded(from, array, array.held)
                                            : array.buffer.copy_to(to.handle);
  report(Direction::between_devices, to, array.type->bytes(), called, result);
  return result;
}

}  // namespace systole::execute

#include "execute/host_copies.h"

#include "observe/metrics.h"

namespace systole::graph {

Download::Download(const Array& array, void* destination)
    : layout_(array.stored() != *array.type ? array.held : nullptr),
      destination_(static_cast<std::byte*>(destination)),
      padded_(layout_ ? layout_->stored.bytes() : 0),
      done_(array.buffer.download(array.stored(), layout_ ? padded_.data() : destination)) {}

void Download::finish() {
  done_.await();
  if (layout_) padding::unpad(*layout_, padded_.data(), destination_);
}

pjrt::Buffer moved(const Array& array, const padding::LayoutPtr& layout, const pjrt::Client& client,
                   PJRT_Device* device) {
  // PJRT wants an address even for no bytes.
  std::vector<std::byte> dense(array.type->bytes() + 1);
  Download(array, dense.data()).finish();
  const Type& type = layout ? layout->stored : *array.type;
  metrics().bytes_from_device += array.stored().bytes();
  metrics().bytes_to_device += type.bytes();
  if (!layout) return client.upload(device, type, dense.data());
  std::vector<std::byte> padded(type.bytes() + 1);
  padding::pad(*layout, dense.data(), padded.data());
  return client.upload(device, type, padded.data());
}

}  // namespace systole::graph

#pragma once

#include "pjrt/client.h"
#include "trace/array.h"

// Copies of arrays that have been computed. They start under the device's lock.
namespace systole::graph {

// Copies an array's elements to the host, without its padding.
class Download {
 public:
  Download(const Array& array, void* destination);
  void finish();

 private:
  padding::LayoutPtr layout_;
  std::byte* destination_;
  std::vector<std::byte> padded_;
  pjrt::Event done_;
};

// A new buffer with the array's elements in `layout`.
pjrt::Buffer moved(const Array& array, const padding::LayoutPtr& layout, const pjrt::Client& client,
                   PJRT_Device* device);

}  // namespace systole::graph

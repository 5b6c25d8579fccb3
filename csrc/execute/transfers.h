#pragma once

#include "execute/executor.h"
#include "observe/listener.h"

// Copies to, from and between devices. One that reads an array starts under its device's lock, once
// the array is computed.
namespace systole::execute {

ArrayPtr upload(DeviceResources& device, hlo::TypePtr type, const void* data);

// Copies an array's elements to the host, without its padding.
class Download {
 public:
  Download(const Array& array, void* destination);
  // Needs no lock.
  void finish();

 private:
  padding::LayoutPtr layout_;
  std::byte* destination_;
  std::vector<std::byte> padded_;
  pjrt::Event done_;
};

// A new buffer with the array's elements in `layout`. They pass through the host, because a program
// for this would have to be compiled for each size.
pjrt::Buffer repadded(DeviceResources& device, const Array& array,
                      const padding::LayoutPtr& layout);

ArrayPtr copy(DeviceResources& from, const Array& array, DeviceResources& to);

}  // namespace systole::execute

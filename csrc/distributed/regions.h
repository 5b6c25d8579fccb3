#pragma once

#include <c10/core/Device.h>

// The `spmd_safe` regions that a device is in. Each edge of the outermost is a cut.
namespace systole::distributed {

void enter_spmd_region(int device);
void leave_spmd_region(int device);
bool in_spmd_region(c10::Device device);

// While this lives, the device is in no region: the ops that it gets differ between the ranks.
class RegionPause {
 public:
  explicit RegionPause(c10::Device device, bool is_needed = true);
  ~RegionPause() noexcept(false);
  RegionPause(const RegionPause&) = delete;
  RegionPause& operator=(const RegionPause&) = delete;

 private:
  int device_, depth_ = 0;
};

}  // namespace systole::distributed

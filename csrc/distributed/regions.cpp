#include "distributed/regions.h"

#include <c10/util/ScopeExit.h>

#include "aten/device/common.h"
#include "execute/runtime.h"

namespace systole::distributed {
namespace {

using trace::spmd_depths;

void cut(int device) {
  if (execute::Runtime* runtime = execute::Runtime::if_open())
    runtime->device(device).flush(trace::Cut::collective);
}

}  // namespace

void enter_spmd_region(int device) {
  if (spmd_depths.at(device) == 0) cut(device);
  ++spmd_depths[device];
}

void leave_spmd_region(int device) {
  const auto leave = c10::make_scope_exit([&] { --spmd_depths[device]; });
  if (spmd_depths.at(device) == 1) cut(device);
}

bool in_spmd_region(c10::Device device) {
  return device.type() == aten::kTpu && spmd_depths[device.index()] > 0;
}

RegionPause::RegionPause(c10::Device device, bool is_needed) : device_(device.index()) {
  if (!is_needed || !in_spmd_region(device)) return;
  cut(device_);
  depth_ = spmd_depths[device_].exchange(0);
}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): it cuts only if nothing is being thrown.
RegionPause::~RegionPause() noexcept(false) {
  if (depth_ == 0) return;
  const auto resume = c10::make_scope_exit([&] { spmd_depths[device_] += depth_; });
  if (std::uncaught_exceptions() == 0) cut(device_);
}

}  // namespace systole::distributed

#pragma once

#include <ATen/core/Tensor.h>

#include "distributed/watchdog.h"

// What trace/relay.h does on the device, for a collective that goes through the host.
namespace systole::distributed {

// Waits for the tensor's value. Unlike a read, this neither raises its failures nor counts as their
// report.
trace::Failures failures_of(const at::Tensor& tensor);

// Makes a finished call's result, which has just been uploaded, a failed value if any rank's was.
void mark_if_failed(const at::Tensor& result, const CollectiveCall& call);

}  // namespace systole::distributed

#pragma once

#include "aten/device/storage.h"
#include "aten/dispatch/signature.h"

// What only Debug mode does.
namespace systole::aten {

bool has_nan_number(const Call& call);

// Records a check that fails if the node's results have a NaN and its inputs had none. No value
// depends on the check, so the results stay readable.
void record_nan_check(Recording& recording, const trace::Op& op, const hlo::Fragment& fragment,
                      std::span<const trace::Slot> inputs, trace::Slot first_result);

}  // namespace systole::aten

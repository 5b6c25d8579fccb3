#pragma once

#include "simulator/objects.h"

// What chips have to do together.
namespace systole::simulator {

// For one process of several, each with one device. It checks libtpu's variables, waits until all
// the others have come, and returns this one's number.
int join_slice(int64_t devices_per_chip);
// The grid that the variables give.
Dims process_bounds();

// Waits until each chip that the program is assigned to launches the same program under the same
// id. Returns the copy that they all run. It throws if one does not come in time.
std::shared_ptr<Program> meet_chips(const std::shared_ptr<Program>& program, int chip,
                                    int launch_id);

}  // namespace systole::simulator

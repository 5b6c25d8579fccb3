#pragma once

#include "execute/device.h"

// What the device does about autograd's backward passes.
namespace systole::aten {

// The calling thread or, in a backward pass, the one that ran forward.
trace::ThreadId users_thread();

// Call after each op. If it is part of a backward pass, the pass ends with a cut, which every
// training loop agrees on. A failure of the step so far is then raised, and the gradients are as
// they were before the pass. Returns whether the pass has started with this op.
bool watch_backward(execute::Device& device);

}  // namespace systole::aten

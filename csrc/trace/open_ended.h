#pragma once

#include "trace/tape.h"

// A user's `while_loop` may never end, and PJRT cannot stop a launch. So such a launch must not
// hold up the user's thread beyond Ctrl-C, nor the process at its exit.
namespace systole::trace {

// The ops of the nodes that hold such a loop: control flow, and a compiled graph.
const Op& while_loop_op();
const Op& looping_graph_op();

bool may_never_end(const Tape& tape);
// Whether this process has recorded one.
bool any_may_never_end();

}  // namespace systole::trace

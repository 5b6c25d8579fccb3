#pragma once

#include <functional>
#include <span>

#include "hlo/ir.h"
#include "trace/ids.h"

// Which of the user's lines called an op. Asking Python takes longer than recording the op, so it
// is asked only for a new history, and the answer serves each later node with the same one.
namespace systole::trace::lines {

void set_finder(std::function<hlo::SourceLine()> finder);

// This thread's line, which lives as long as the process. It is null without a finder, or once too
// many lines are known. It calls Python, so no lock may be held.
const hlo::SourceLine* current();

// For a node that this thread is recording. `note_wanted` must follow once the op has finished.
void want(History history);
void note_wanted();
// Gives the thread's line to these. As with `current`, no lock may be held.
void note(std::span<const History> histories);
// A history that stands for nothing but the thread's line.
History here();
// Each new program allows so many more questions. Code that keeps changing but needs no more
// programs thus stops paying for lines.
void allow_more();

// Null if nobody has asked.
const hlo::SourceLine* of(History history);

}  // namespace systole::trace::lines

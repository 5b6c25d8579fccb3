#pragma once

#include "execute/device.h"

namespace systole::aten {

// Those of the user's thread, in backward too. They do not change within an op.
const trace::Settings& settings();
// For a fragment that is recorded now.
hlo::Precision precision_for(const hlo::Fragment& fragment);

// Spans one op of the user's, which may be made of others, and sets up the thread's recording
// context for it. The three modes differ only in what they do at its end.
class OpScope {
 public:
  OpScope();
  ~OpScope();
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;

  // Call with no lock held, once the op is recorded.
  void finish(execute::Device& device) const;

 private:
  bool outermost_;
};

// The work that the thread has recorded so far may not fit either. That is settled before its next
// op, when the batch's tensors have gone, and raises nothing more.
void note_lack_of_memory(execute::Device& device);

}  // namespace systole::aten

#pragma once

#include <array>
#include <atomic>

#include "trace/departures.h"
#include "trace/settings.h"

namespace systole::trace {

struct Capture;

// All that recording an op depends on, apart from its arguments.
struct RecordingContext {
  // Whose ops this thread records: its own or, in backward, those of the thread that ran forward.
  ThreadId thread;
  // Whether it is inside an op already. PyTorch makes many ops out of others.
  bool inside_op = false;
  CallId call;
  ListCallId list_call;
  LineId line;
  // That of the next node, and whether any of this op's is new.
  History history = 0;
  bool wants_lines = false;
  // Those that the op has made, which the listeners have yet to hear of.
  Departures departures = 0;
  // While this is set, ops go there and to no device, so no result can be read.
  Capture* capture = nullptr;
  // A copy, so that an op takes no lock for them, with whose they are and how recent.
  Settings settings;
  ThreadId settings_thread;
  int64_t settings_version = 0;
};

inline constinit thread_local RecordingContext context;

// By device index: how many `spmd_safe` regions it is in.
inline constinit std::array<std::atomic<int>, 128> spmd_depths{};

}  // namespace systole::trace

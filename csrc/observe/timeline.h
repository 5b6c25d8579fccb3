#pragma once

#include <map>

#include "observe/listener.h"

// What the devices do while a profiler is on, as the host sees it.
namespace systole::observe::timeline {

enum class Work : uint8_t { launch, compile, upload, download, copy };

struct Caller {
  // The profiler's number for the op that the thread is in; 0 outside any.
  uint64_t op;
  int32_t thread;
  int device;
};

// One call by the host, and the work that it starts.
struct Activity {
  Work work;
  int device;
  Caller caller;
  // In nanoseconds of the system clock. The work may start long after the call has returned, and
  // `finished` is 0 until it ends.
  int64_t called, returned, started;
  std::atomic<int64_t> finished = 0;
  int64_t bytes = 0;
  ProgramId program;
  std::atomic<bool> from_disk = false;
  // Of a launch: why it was cut, how many nodes it has of each op, and the callers of those.
  Cut cut = Cut::op;
  std::map<std::string, int64_t> ops;
  std::vector<uint64_t> recorded_in;
};
using Activities = std::vector<std::shared_ptr<Activity>>;

void start(Caller (*locate)());
// In the order in which the calls returned.
Activities stop();
bool is_on();

}  // namespace systole::observe::timeline

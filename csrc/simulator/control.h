#pragma once

#include <string>
#include <string_view>

#include "simulator/signal.h"

// What tests and benchmarks have asked for through tools/simulator.py, and the counts that they
// read. A `kind` of work is "compile", "launch", "upload" or "download".
namespace systole::simulator::control {

struct Injected {
  Status status;
  // Whether the failure comes through the call's event and results.
  bool late = false;
};

// Counts a PJRT call, blocks it if that was asked for, and says whether it is to fail.
Injected enter(std::string_view call);

// How long one piece of work takes.
class Delay {
 public:
  explicit Delay(std::string_view kind);
  // Blocks until work that began at `start` is due and not held. Returns when it was so.
  Clock::time_point sit_out(Clock::time_point start) const;

  Clock::duration length{};

 private:
  std::string_view kind_;
  int64_t resets_;
};

// A compile is under way while one of these lives.
struct Compiling {
  Compiling();
  ~Compiling();
  Compiling(const Compiling&) = delete;
  Compiling& operator=(const Compiling&) = delete;
};

// Work is reported as ended before its event fires.
void launch_began();
void launch_ended(Clock::duration busy);
void download_began(bool buffer_is_ready);
void download_ended();

int64_t capacity(int64_t published);
// How long a launch waits for the other chips of its program.
Clock::duration patience();
bool overruns_structs();
bool corrupts_downloads();
bool repeats_results();
// For a client that is not told where the CPU plugin is.
std::string wrapped_library();

}  // namespace systole::simulator::control

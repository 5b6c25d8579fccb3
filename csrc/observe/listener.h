#pragma once

#include <atomic>
#include <chrono>

#include "hlo/library.h"
#include "trace/cut.h"
#include "trace/departures.h"
#include "trace/tape.h"

// How metrics, explain(), the profiler, dumps and preflight learn what the runtime does.
namespace systole::observe {

using namespace trace;
using Time = std::chrono::system_clock::time_point;

inline Time now() { return std::chrono::system_clock::now(); }
inline double seconds_since(Time start) {
  return std::chrono::duration<double>(now() - start).count();
}

// A tape that has no program yet.
struct Miss {
  Miss(const Tape& tape, Cut cut, ProgramId program, bool number_changed);

  ProgramId program;
  Cut cut;
  // Whether it has one, but with another offset or coefficient folded in.
  bool number_changed;
  // Equal for tapes that are compiled with the same options.
  int64_t options;
  // By node. A digest stands for all that the node computes.
  std::vector<std::string> ops;
  std::vector<int64_t> digests;
  std::vector<std::string> input_types;
  std::vector<Slot> results;
  // Whether it has sizes that vary under bounds, and the ops that could not take such sizes.
  bool bounded = false;
  std::vector<std::string> unbounded;
  // Of the tape that it was cut from. The listeners have heard where each was.
  Departures departures = 0;
  // For a listener to fill in. If the launch fails, its error names this line.
  std::string users_line;
};

struct Compiled {
  // None where only XLA's options were tried.
  ProgramId program;
  bool from_disk;
  double seconds;
};

struct Launched {
  int device;
  ProgramId program;
  const Tape& tape;
  Cut cut;
  // Only while a profiler is on.
  Time called;
  const pjrt::CompletionPtr& done;
  // What the device's tensors take, computed yet or not.
  int64_t tensor_bytes;
};

// The host has waited for the device, to read a value or in `synchronize`.
struct Waited {
  Cut cause;
  // Whether the wait had to cut the tape.
  bool has_cut;
  double seconds;
};

enum class Direction : uint8_t { upload, download, between_devices };

struct Transferred {
  Direction direction;
  int device;
  int64_t bytes;
  Time called;
  pjrt::CompletionPtr done;
  // The new array, if it makes one.
  ArrayPtr array = nullptr;
  int64_t tensor_bytes = 0;
};

class Listener {
 public:
  virtual ~Listener() = default;

  // These come on the user's thread with no lock held, so they may call Python, and may throw.
  virtual void op_started() {}
  virtual void op_finished() {}
  // The op that has just finished made its tape unlike all recent ones.
  virtual void departed(Departures /*ways*/) {}
  virtual void fell_back(const std::string& /*op*/, const std::string& /*reason*/,
                         bool /*is_allowed*/) {}
  // After a throw the tape stays where it is, to be tried again at the next cut.
  virtual void missed(Miss& /*miss*/) {}
  // A fallback's time, less the wait for its operands.
  virtual void ran_on_cpu(const std::string& /*op*/, double /*seconds*/) {}
  virtual void waited(const Waited& /*event*/) {}

  // These come on any thread, and under any lock.
  // The new node is the tape's last.
  virtual void recorded(const Tape& /*tape*/, int64_t /*tensor_bytes*/) {}
  virtual void cut(Cut /*cut*/) {}
  // The bytes of all the results on the tape that is being cut, at their true and padded sizes.
  virtual void sized(int64_t /*exact_bytes*/, int64_t /*padded_bytes*/) {}
  // A part of what was cut, on the thread that cut it.
  virtual void queued(const Tape& /*tape*/) {}
  virtual void compiling(ProgramId /*program*/, const hlo::library::ModuleText& /*text*/,
                         const pjrt::Options& /*options*/) {}
  virtual void compiled(const Compiled& /*event*/) {}
  // The program could not be compiled or did not fit, so its tape will run in halves.
  virtual void split(ProgramId /*program*/, const std::string& /*cause*/) {}
  virtual void launched(const Launched& /*event*/) {}
  virtual void transferred(const Transferred& /*event*/) {}
};

// A listener stays for as long as the process lives, so telling them takes no lock.
void add_listener(Listener& listener);
inline std::array<std::atomic<Listener*>, 8> listeners{};

template <class... Parameters, class... Arguments>
void notify(void (Listener::*event)(Parameters...), Arguments&&... arguments) {
  for (const std::atomic<Listener*>& slot : listeners) {
    Listener* const listener = slot.load(std::memory_order_acquire);
    if (listener == nullptr) return;
    (listener->*event)(arguments...);
  }
}

}  // namespace systole::observe

#pragma once

#include "observe/metrics.h"
#include "trace/tape.h"

// What the devices do while a profiler is on, as the host sees it.
namespace systole::graph::timeline {

enum class Work : uint8_t { launch, compile, upload, download, copy };

struct Caller {
  // The profiler's number for the op that the thread is in; 0 outside any.
  uint64_t op;
  int32_t thread;
  int device;
};

struct Activity {
  Work work;
  int device;
  Caller caller;
  // In nanoseconds of the system clock. `finished` is 0 until then.
  int64_t called, returned = 0;
  std::atomic<int64_t> finished = 0;
  int64_t bytes = 0;
  int64_t program = 0;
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

// Call before a node is added.
void note_node(const Tape& tape);

// One call by the host, and the work that it starts. It does nothing while no profiler is on.
class Span {
 public:
  // A transfer.
  Span(Work work, int device, int64_t bytes);
  // A launch.
  Span(int device, int64_t program, const Tape& tape, Cut cut);
  // A compile, on the caller's device.
  explicit Span(int64_t program);

  // The call has returned. Its work is done, or will be with the event, or at `finish`.
  void done() const;
  void done_with(const pjrt::Event& event) const;
  void done_with(const pjrt::Buffer& buffer) const;
  void started() const;
  void finish(bool from_disk = false) const;

 private:
  std::shared_ptr<Activity> activity_;
};

}  // namespace systole::graph::timeline

#include "observe/timeline.h"

namespace systole::observe::timeline {
namespace {

using ActivityPtr = std::shared_ptr<Activity>;

int64_t nanoseconds(Time time) { return std::chrono::nanoseconds(time.time_since_epoch()).count(); }

void finish_with(pjrt::Completion& done, const ActivityPtr& activity) {
  done.on_set([activity] { activity->finished = nanoseconds(now()); });
}

// The call that asked for work which another thread starts.
struct Request {
  Caller caller;
  int64_t time;
};

template <class Key>
void attribute(Activity& activity, std::map<Key, Request>& requests, Key key) {
  const auto noted = requests.extract(key);
  if (!noted) return;
  activity.caller = noted.mapped().caller;
  activity.called = activity.returned = noted.mapped().time;
}

class Timeline final : public Listener {
 public:
  Activities restart(Caller (*locate)()) {
    const std::lock_guard lock(mutex_);
    locate_ = locate;
    recorded_in_.clear();
    cut_in_.clear();
    missed_in_.clear();
    compiling_.clear();
    return std::exchange(activities_, {});
  }
  bool is_on() const { return locate_.load(std::memory_order_relaxed) != nullptr; }

 private:
  // Runs `describe` on a new activity, if a profiler is on.
  template <class Describe>
  void add(Work work, std::optional<int> device, Time called, const Describe& describe) {
    const auto locate = locate_.load(std::memory_order_relaxed);
    if (locate == nullptr) return;
    const Caller caller = locate();
    const auto activity =
        std::make_shared<Activity>(work, device.value_or(caller.device), caller,
                                   nanoseconds(called), nanoseconds(now()), nanoseconds(called));
    const std::lock_guard lock(mutex_);
    describe(activity);
    activities_.push_back(activity);
  }

  void recorded(const Tape& tape, int64_t /*tensor_bytes*/) override {
    const auto locate = locate_.load(std::memory_order_relaxed);
    if (locate == nullptr || context.capture != nullptr) return;
    const uint64_t op = locate().op;
    const std::lock_guard lock(mutex_);
    std::vector<uint64_t>& ops = recorded_in_[&tape];
    if (tape.nodes().size() == 1) ops.clear();
    if (op != 0 && (ops.empty() || ops.back() != op)) ops.push_back(op);
  }

  void queued(const Tape& tape) override { note_caller(cut_in_, &tape); }
  void missed(Miss& miss) override { note_caller(missed_in_, miss.program); }

  template <class Key>
  void note_caller(std::map<Key, Request>& requests, Key key) {
    const auto locate = locate_.load(std::memory_order_relaxed);
    if (locate == nullptr) return;
    const Caller caller = locate();
    const std::lock_guard lock(mutex_);
    requests[key] = {caller, nanoseconds(now())};
  }

  void compiling(ProgramId program, const hlo::library::ModuleText& /*text*/,
                 const pjrt::Options& /*options*/) override {
    add(Work::compile, std::nullopt, now(), [&](const ActivityPtr& activity) {
      activity->program = program;
      attribute(*activity, missed_in_, program);
      activity->device = activity->caller.device;
      compiling_[program] = activity;
    });
  }

  void compiled(const Compiled& event) override {
    const std::lock_guard lock(mutex_);
    if (const auto entry = compiling_.extract(event.program)) {
      entry.mapped()->from_disk = event.from_disk;
      entry.mapped()->finished = nanoseconds(now());
    }
  }

  void launched(const Launched& event) override {
    // It has no time if the profiler started during the call.
    add(Work::launch, event.device, event.called == Time() ? now() : event.called,
        [&](const ActivityPtr& activity) {
          activity->program = event.program;
          activity->cut = event.cut;
          for (const Node& node : event.tape.nodes()) ++activity->ops[node.op->name];
          if (auto noted = recorded_in_.extract(&event.tape))
            activity->recorded_in = std::move(noted.mapped());
          attribute(*activity, cut_in_, &event.tape);
          finish_with(*event.done, activity);
        });
  }

  void transferred(const Transferred& event) override {
    const Work work = event.direction == Direction::upload     ? Work::upload
                      : event.direction == Direction::download ? Work::download
                                                               : Work::copy;
    add(work, event.device, event.called, [&](const ActivityPtr& activity) {
      activity->bytes = event.bytes;
      finish_with(*event.done, activity);
    });
  }

  // Null while no profiler is on.
  std::atomic<Caller (*)()> locate_ = nullptr;
  std::mutex mutex_;
  Activities activities_;
  std::map<const Tape*, std::vector<uint64_t>> recorded_in_;
  std::map<const Tape*, Request> cut_in_;
  std::map<ProgramId, Request> missed_in_;
  std::map<ProgramId, ActivityPtr> compiling_;
};

Timeline& instance = *new Timeline;

}  // namespace

void start(Caller (*locate)()) {
  add_listener(instance);
  instance.restart(locate);
}

Activities stop() { return instance.restart(nullptr); }

bool is_on() { return instance.is_on(); }

}  // namespace systole::observe::timeline

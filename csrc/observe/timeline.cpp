#include "observe/timeline.h"

#include <chrono>

namespace systole::graph::timeline {
namespace {

// Null while no profiler is on.
std::atomic<Caller (*)()> locator = nullptr;

struct Journal {
  std::mutex mutex;
  Activities activities;
  std::map<const Tape*, std::vector<uint64_t>> recorded_in;
};
Journal& journal = *new Journal;

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::shared_ptr<Activity> begin(Work work, std::optional<int> device) {
  const auto locate = locator.load(std::memory_order_relaxed);
  if (locate == nullptr) return nullptr;
  const Caller caller = locate();
  return std::make_shared<Activity>(work, device.value_or(caller.device), caller, now());
}

}  // namespace

void start(Caller (*locate)()) {
  stop();
  locator = locate;
}

Activities stop() {
  locator = nullptr;
  const std::lock_guard lock(journal.mutex);
  journal.recorded_in.clear();
  return std::exchange(journal.activities, {});
}

bool is_on() { return locator.load(std::memory_order_relaxed) != nullptr; }

void note_node(const Tape& tape) {
  const auto locate = locator.load(std::memory_order_relaxed);
  if (locate == nullptr) return;
  const uint64_t op = locate().op;
  const std::lock_guard lock(journal.mutex);
  std::vector<uint64_t>& ops = journal.recorded_in[&tape];
  if (tape.empty()) ops.clear();
  if (op != 0 && (ops.empty() || ops.back() != op)) ops.push_back(op);
}

Span::Span(Work work, int device, int64_t bytes) : activity_(begin(work, device)) {
  if (activity_) activity_->bytes = bytes;
}

Span::Span(int device, int64_t program, const Tape& tape, Cut cut)
    : activity_(begin(Work::launch, device)) {
  if (!activity_) return;
  activity_->program = program;
  activity_->cut = cut;
  for (const Node& node : tape.nodes()) ++activity_->ops[node.op->name];
  const std::lock_guard lock(journal.mutex);
  if (auto noted = journal.recorded_in.extract(&tape))
    activity_->recorded_in = std::move(noted.mapped());
}

Span::Span(int64_t program) : activity_(begin(Work::compile, std::nullopt)) {
  if (activity_) activity_->program = program;
}

void Span::started() const {
  if (!activity_) return;
  activity_->returned = now();
  const std::lock_guard lock(journal.mutex);
  journal.activities.push_back(activity_);
}

void Span::finish(bool from_disk) const {
  if (!activity_) return;
  activity_->from_disk = from_disk;
  activity_->finished = now();
}

void Span::done() const {
  finish();
  started();
}

void Span::done_with(const pjrt::Event& event) const {
  if (activity_) event.on_ready([span = *this] { span.finish(); });
  started();
}

void Span::done_with(const pjrt::Buffer& buffer) const {
  if (activity_) done_with(buffer.defined());
}

}  // namespace systole::graph::timeline

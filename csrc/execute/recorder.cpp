#include "execute/recorder.h"

namespace systole::execute {

void Recorder::use_settings(const TapeSettings& settings) {
  if (tape_->settings() == settings) return;
  cut(Cut::settings);
  tape_->set_settings(settings);
}

void Recorder::count_node(const Op& op, int64_t weight) {
  // Adding up the tape's uploads takes a walk over its inputs, so it is done only now and then.
  if (recently_uploaded_bytes_.load(std::memory_order_relaxed) > CutPolicy::kFullBytes / 16) {
    recently_uploaded_bytes_ = 0;
    policy_.set_held_bytes(tape_->orphaned_upload_bytes());
  }
  // A cut among an optimizer's ops would keep each tensor's from fusing, so they count for little.
  const bool counts = !context.list_call || tape_->nodes().size() % 8 == 0;
  if (counts && policy_.observe(op.hash, weight)) is_full_.store(true, std::memory_order_relaxed);
}

void Recorder::cut(Cut cut) {
  require(context.capture == nullptr, "the host needs a value of the graph");
  tape_->drop_unused_inputs();
  if (tape_->empty()) return;
  notify(&observe::Listener::cut, cut);
  policy_ = {};
  is_full_.store(false, std::memory_order_relaxed);
  recently_uploaded_bytes_.store(0, std::memory_order_relaxed);
  auto [division, replacements, repaddings, bug] =
      bounder_.arrange(*tape_, cut, device_.memory.available());
  if (replacements.empty() && (!division || division->changes_nothing())) {
    std::unique_ptr<Tape> next = scheduler_.blank_tape();
    next->set_settings(tape_->settings());
    scheduler_.add(std::exchange(tape_, std::move(next)), cut, std::move(repaddings));
  } else {
    std::vector<std::unique_ptr<Tape>> parts = tape_->divide(division->parts, replacements);
    if (division->unfinished) {
      tape_ = std::move(parts.back());
      parts.pop_back();
      for (const Node& node : tape_->nodes()) policy_.observe(node.op->hash, 1);
    }
    for (std::unique_ptr<Tape>& part : parts)
      scheduler_.add(std::move(part), cut, std::exchange(repaddings, {}));
  }
  // Only now, so that the tape still runs at the next cut.
  if (bug) throw Error(*bug);
}

}  // namespace systole::execute

#include "execute/recorder.h"

#include "trace/lines.h"
#include "trace/relay.h"

namespace systole::execute {
namespace {

// A step that is skipped gives each weight the buffer that its program would have overwritten. A
// piece that writes a weight without reading it has none. Ops on lists are never cut that finely.
bool is_update_by_hand(const JobQueue& queue, const Tape& tape) {
  const auto is_optimizers = [](const StepPtr& step) {
    return step->phase == Step::Phase::optimizer;
  };
  return std::ranges::any_of(queue.open_steps(), is_optimizers) &&
         std::ranges::any_of(tape.nodes(), [](const Node& node) { return !node.list_call; }) &&
         std::ranges::count(tape.overwritten_inputs(), true) > 0;
}

int64_t result_bytes(const Tape& tape, const Tape::Replacements& replacements = {}) {
  int64_t bytes = 0;
  for (size_t i = 0; i < tape.nodes().size(); ++i) {
    const bool is_padded = !replacements.empty() && replacements[i];
    const hlo::FragmentPtr& fragment =
        is_padded ? replacements[i]->fragment : tape.nodes()[i].fragment;
    for (const hlo::TypePtr& type : fragment->results) bytes += type->bytes();
  }
  return bytes;
}

}  // namespace

void Recorder::use_settings(const TapeSettings& settings) {
  if (tape_->settings() == settings) return;
  cut(Cut::settings);
  tape_->set_settings(settings);
}

void Recorder::count_node(const Op& op, const hlo::Fragment& fragment, int64_t weight) {
  if (context.inside_op && context.settings.mode == Mode::fused) {
    context.departures |= departures_.observe(op.hash, fragment.digest[0]);
    context.history = departures_.history();
    if (departures_.history_is_new()) lines::want(context.history);
  } else {
    // An op that is cut at once gets its line only if it needs a program.
    context.history = context.inside_op ? op.hash + fragment.digest[0] : 0;
  }
  // Adding up the tape's uploads takes a walk over its inputs, so it is done only now and then.
  if (recently_uploaded_bytes_ > CutPolicy::kFullBytes / 16) {
    recently_uploaded_bytes_ = 0;
    policy_.set_held_bytes(tape_->orphaned_upload_bytes());
  }
  has_compiled_graph_ = has_compiled_graph_ || weight > 1;
  // A cut among an optimizer's ops would keep each tensor's from fusing, so they count for little.
  const bool counts = !context.list_call || tape_->nodes().size() % 8 == 0;
  if (counts && policy_.observe(op.hash, weight)) is_full_.store(true, std::memory_order_relaxed);
}

void Recorder::note_upload(int64_t bytes) {
  uploaded_bytes_ += bytes;
  recently_uploaded_bytes_ += bytes;
}

Milestone Recorder::milestone() {
  if (tape_->empty()) return std::make_shared<std::optional<JobId>>(queue_.latest());
  if (!open_milestone_) open_milestone_ = std::make_shared<std::optional<JobId>>();
  return open_milestone_;
}

// A model's layers are programs of their own in any case, so the device may as well run them while
// backward is recorded.
bool Recorder::has_layers_to_send() const {
  const auto division = division_of(*tape_, Cut::forward, memos_);
  return division && division->unfinished;
}

void Recorder::cut(Cut cut) {
  require(context.capture == nullptr, "the host needs a value of the graph");
  tape_->order_inputs();
  if (cut == Cut::forward && !has_layers_to_send()) return;
  const std::optional<Error> bug = tape_->empty() ? std::nullopt : queue_parts(cut);
  if (open_milestone_ && tape_->empty()) *std::exchange(open_milestone_, nullptr) = queue_.latest();
  // Only now, so that the tape still runs.
  if (bug) throw Error(*bug);
}

std::optional<Error> Recorder::queue_parts(Cut cut) {
  notify(&observe::Listener::cut, cut);
  policy_ = {};
  arranger_.start_cut();
  const Departures departures = departures_.cut();
  is_full_.store(false, std::memory_order_relaxed);
  recently_uploaded_bytes_ = 0;
  const TapeSettings settings = tape_->settings();
  auto [division, replacements, repaddings, bug] =
      in_spmd_region() ? shared_bounder_.arrange_alike(*tape_, cut)
                       : own_bounder_.arrange(*tape_, cut, device_.memory.available());
  const int64_t exact_bytes = result_bytes(*tape_);
  notify(&observe::Listener::sized, exact_bytes,
         replacements.empty() ? exact_bytes : result_bytes(*tape_, replacements));
  if (!repaddings.empty()) repadder_.queue(std::exchange(repaddings, {}), settings, cut);

  const bool is_single_op = !std::exchange(has_compiled_graph_, false) && cut == Cut::op;
  if (replacements.empty() && (!division || division->changes_nothing())) {
    std::unique_ptr<Tape> whole = std::exchange(tape_, queue_.blank_tape());
    tape_->set_settings(settings);
    if (is_single_op) whole->set_settings({settings.compile->for_single_ops});
    queue_arranged(std::move(whole), cut, departures);
  } else {
    std::vector<std::unique_ptr<Tape>> parts = tape_->divide(division->parts, replacements);
    if (division->unfinished) {
      tape_ = std::move(parts.back());
      parts.pop_back();
      if (tape_->rendezvous())
        tape_->set_rendezvous(tape_->rendezvous()->split_off(count_collectives(*tape_)));
      for (const Node& node : tape_->nodes()) policy_.observe(node.op->hash, 1);
    }
    for (std::unique_ptr<Tape>& part : parts) queue_arranged(std::move(part), cut, departures);
    // Arranging gave the arrays that those share with the open tape places on other tapes.
    if (!tape_->empty())
      tape_ = std::move(tape_->divide(std::array{range(std::ssize(tape_->nodes()))})[0]);
  }
  queue_.end_cut(cut, std::exchange(uploaded_bytes_, 0));
  return bug;
}

void Recorder::queue_arranged(std::unique_ptr<Tape> tape, Cut cut, Departures departures) {
  const bool stays_whole =
      keeps_whole(cut) || tape->rendezvous() || is_update_by_hand(queue_, *tape);
  const auto parts = stays_whole ? std::vector<Tape::Part>() : arranger_.parts_of(*tape);
  if (parts.empty()) return queue_.add(std::move(tape), cut, departures);
  for (std::unique_ptr<Tape>& piece : tape->divide(parts)) {
    if (arranger_.was_irregular()) piece->set_irregular();
    queue_.add(std::move(piece), cut, departures);
  }
}

}  // namespace systole::execute

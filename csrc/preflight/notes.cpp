#include "preflight/notes.h"

namespace systole::preflight {
namespace {

constexpr std::string_view kUpload = "a copy from the host";

const Node& node_of(const Tape& tape, Slot result) {
  return *std::prev(std::ranges::upper_bound(tape.nodes(), result, {}, &Node::first_result));
}

class NoteTaker final : public observe::Listener {
 public:
  explicit NoteTaker(const DryRun& dry_run) : dry_run_(dry_run) {}

  Notes notes() {
    const std::lock_guard lock(mutex_);
    return notes_;
  }

  std::string maker_of(const Array& array) {
    const std::lock_guard lock(mutex_);
    const auto found = residents_.find(&array);
    return std::string(found != residents_.end() ? found->second.op : kUpload);
  }

 private:
  // An array that has a buffer.
  struct Resident {
    std::weak_ptr<Array> array;
    std::string_view op;
    LineId line;
  };

  void op_started() override { context.line = {dry_run_.locate()}; }

  void fell_back(const std::string& op, const std::string& reason, bool /*is_allowed*/) override {
    dry_run_.on_fallback(op, reason);
  }

  void recorded(const Tape& tape, int64_t tensor_bytes) override {
    const std::lock_guard lock(mutex_);
    position_of(tape, tape.nodes().back());
    most_tensor_bytes_ = std::max(most_tensor_bytes_, tensor_bytes);
  }

  void transferred(const observe::Transferred& event) override {
    if (event.direction != observe::Direction::upload || !event.array) return;
    const std::lock_guard lock(mutex_);
    residents_[event.array.get()] = {event.array, kUpload, context.line};
    most_tensor_bytes_ = std::max(most_tensor_bytes_, event.tensor_bytes);
  }

  void compiling(ProgramId program, const std::string& text,
                 const pjrt::Options& options) override {
    const std::lock_guard lock(mutex_);
    notes_.programs[program] = {text, options};
  }

  void launched(const observe::Launched& event) override {
    const std::lock_guard lock(mutex_);
    Notes::ProgramUse& use = notes_.programs[event.program];
    if (use.calls.empty()) {
      for (const Node& node : event.tape.nodes())
        use.calls.push_back(position_of(event.tape, node));
    }
    const int64_t other_bytes = bytes_apart_from(event.tape.inputs());
    notes_.launches.push_back({event.program, other_bytes,
                               std::max(std::exchange(most_tensor_bytes_, 0), event.tensor_bytes)});
    add_outputs(event.tape);
    if (other_bytes <= use.most_other_bytes) return;
    use.most_other_bytes = other_bytes;
    use.arrays.clear();
    for (const auto& [key, resident] : residents_) {
      if (const ArrayPtr array = resident.array.lock()) {
        const Type& type = array->stored();
        ++use.arrays[{concat(type), std::string(resident.op), resident.line.value, type.bytes()}];
      }
    }
  }

  // Among the calls, to which it is added if it is new.
  size_t position_of(const Tape& tape, const Node& node) {
    const auto [entry, is_new] =
        positions_.try_emplace({node.fragment->digest, node.precision}, notes_.calls.size());
    if (is_new) {
      const auto words =
          std::span(tape.words()).subspan(node.first_word, node.fragment->word_count);
      notes_.calls.push_back({node.op->name,
                              node.line,
                              context.capture != nullptr,
                              node.fragment,
                              {words.begin(), words.end()},
                              node.precision});
    }
    return entry->second;
  }

  // Also forgets the arrays that have gone.
  int64_t bytes_apart_from(const std::vector<ArrayPtr>& inputs) {
    int64_t bytes = 0;
    std::erase_if(residents_, [&](const auto& entry) {
      const ArrayPtr array = entry.second.array.lock();
      bytes += array ? array->stored().bytes() : 0;
      return !array;
    });
    for (const ArrayPtr& input : inputs)
      bytes -= residents_.contains(input.get()) ? input->stored().bytes() : 0;
    return bytes;
  }

  void add_outputs(const Tape& tape) {
    for (const Tape::Output& output : tape.outputs()) {
      const Node& node = node_of(tape, output.slot);
      Resident resident{tape.result(output), node.op->name, node.line};
      if (output.donor != Tape::kNoDonor) {
        // A tensor that is updated in place is still known by the line that made it.
        const auto donor = residents_.extract(tape.inputs()[output.donor].get());
        if (donor && tape.overwrites(output)) resident.line = donor.mapped().line;
      }
      residents_[tape.result(output).get()] = std::move(resident);
    }
  }

  const DryRun& dry_run_;
  std::mutex mutex_;
  Notes notes_;
  std::map<std::pair<std::array<int64_t, 2>, hlo::Precision>, size_t> positions_;
  std::unordered_map<const Array*, Resident> residents_;
  int64_t most_tensor_bytes_ = 0;
};

NoteTaker* taker = nullptr;

}  // namespace

void take_notes(const DryRun& dry_run) { add_listener(*(taker = new NoteTaker(dry_run))); }

Notes notes() { return taker->notes(); }

std::string maker_of(const Array& array) { return taker->maker_of(array); }

}  // namespace systole::preflight

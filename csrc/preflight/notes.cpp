#include "preflight/notes.h"

#include "hlo/attributes.h"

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

  void compiling(ProgramId program, const hlo::library::ModuleText& text,
                 const pjrt::Options& options) override {
    const std::lock_guard lock(mutex_);
    notes_.programs[program] = {text.plain(), options};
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

std::vector<Product> products_of(const Notes::OpCall& call) {
  constexpr std::array kPassesByPrecision{1, 3, 6};
  const hlo::Function& function = call.fragment->function;
  std::vector<Product> products;
  for_each_instruction(function.body, [&](const hlo::Instruction& instruction) {
    const hlo::PrecisionConfig* config = precision_of(instruction);
    if (config == nullptr) return;
    const Type &right = function.types[instruction.operands[1]],
               &result = function.types[instruction.results[0]];
    const auto* dot = std::get_if<hlo::attr::Dot>(instruction.attributes.get());
    // A convolution's kernel has its output features last.
    const int64_t depth =
        product(pick(right.dims, dot ? dot->contraction.right : range(std::ssize(right.dims) - 1)));
    const int64_t batch = dot ? product(pick(right.dims, dot->contraction.right_batch)) : 1;
    if (right.numel() == 0) return;
    const int64_t columns = right.numel() / (batch * depth);
    const bool is_split = config->matters && is_float(right.dtype) && right.dtype != bf16;
    const auto precision = static_cast<size_t>(config->chosen.value_or(call.precision));
    double flops = 2.0 * static_cast<double>(depth) * static_cast<double>(result.numel());
    // The zeros that a transposed convolution puts between its inputs need no work.
    if (const auto* convolution = std::get_if<hlo::attr::Convolution>(instruction.attributes.get()))
      flops /= static_cast<double>(product(convolution->window.input_dilations));
    products.emplace_back(dot != nullptr, result.numel() / (batch * columns), depth, columns, flops,
                          is_split ? kPassesByPrecision[precision] : 1);
  });
  return products;
}

bool has_loop(const Notes::OpCall& call) {
  bool found = false;
  for_each_instruction(call.fragment->function.body, [&](const hlo::Instruction& instruction) {
    found = found || instruction.opcode == hlo::Opcode::while_loop;
  });
  return found;
}

void take_notes(const DryRun& dry_run) { add_listener(*(taker = new NoteTaker(dry_run))); }

Notes notes() { return taker->notes(); }

std::string maker_of(const Array& array) { return taker->maker_of(array); }

}  // namespace systole::preflight

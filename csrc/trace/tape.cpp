#include "trace/tape.h"

#include <algorithm>
#include <unordered_set>

#include "trace/lines.h"
#include "trace/relay.h"

namespace systole::trace {
namespace {

// Below this, taking over an unrelated buffer saves less than another variant of a program costs.
constexpr int64_t kLeastUnrelatedDonation = 1 << 20;

std::atomic<int64_t> last_id = 0;

}  // namespace

hlo::Location Node::location() const { return {&op->name, lines::of(history)}; }

void Tape::clear() {
  count_as_queued(false);
  id_ = {++last_id};
  has_checks_ = has_new_checks_ = is_irregular_ = false;
  rendezvous_ = nullptr;
  results_.clear();
  nodes_.clear();
  operands_.clear();
  words_.clear();
  inputs_.clear();
  outputs_.clear();
  key_.clear();
}

Slot Tape::use(const ArrayPtr& array) {
  if (array->tape != id_) {
    array->tape = id_;
    array->slot = ~static_cast<Slot>(inputs_.size());
    inputs_.push_back(array);
  }
  return array->slot;
}

Slot Tape::record(const Op& op, hlo::FragmentPtr fragment, std::span<const Slot> operands,
                  std::span<const int32_t> words, hlo::Precision precision) {
  const auto first = static_cast<Slot>(results_.size());
  for (const hlo::TypePtr& type : fragment->results) results_.push_back({&type, nullptr});
  if (operands.empty() && fragment->results.size() == 1) results_.back().created_as = first;
  has_checks_ = has_checks_ || !fragment->checks.empty();
  has_new_checks_ = has_new_checks_ || (!fragment->checks.empty() && !op.repeats_checks);
  nodes_.push_back({&op, std::move(fragment), precision, static_cast<uint32_t>(operands_.size()),
                    static_cast<uint32_t>(words_.size()), first, context.call, context.list_call,
                    context.thread, context.line, context.history});
  operands_.insert(operands_.end(), operands.begin(), operands.end());
  words_.insert(words_.end(), words.begin(), words.end());
  return first;
}

ArrayPtr Tape::array(Slot slot) {
  if (slot < 0) return inputs_[~slot];
  Result& result = results_[slot];
  if (!result.array) {
    result.array = std::make_shared<Array>(*result.type);
    result.array->is_computed = true;
    result.array->tape = id_;
    result.array->slot = slot;
  }
  return result.array;
}

void Tape::overwrite(const Array& old, Slot slot) {
  if (old.tape != id_ || slot < 0) return;
  const int input = old.slot < 0 ? ~old.slot : results_[old.slot].overwrites;
  if (input != kNoDonor) results_[slot].overwrites = input;
  if (old.slot >= 0 && results_[old.slot].created_as)
    results_[slot].created_as = results_[old.slot].created_as;
}

std::vector<bool> Tape::overwritten_inputs() const {
  std::vector<bool> overwritten(inputs_.size());
  for (const Result& result : results_) {
    if (result.overwrites != kNoDonor) overwritten[result.overwrites] = true;
  }
  return overwritten;
}

int64_t Tape::orphaned_upload_bytes() const {
  int64_t bytes = 0;
  for (const ArrayPtr& input : inputs_) {
    if (!input->is_computed && holders_of(input) == 1) bytes += input->type->bytes();
  }
  return bytes;
}

ThreadId Tape::thread() const {
  const auto is_first = [&](const Node& node) { return node.thread == nodes_[0].thread; };
  return std::ranges::all_of(nodes_, is_first) ? nodes_[0].thread : kAnyThread;
}

bool Tape::is_dead() const {
  return !rendezvous_ && !has_checks() && std::ranges::none_of(results_, [](const Result& result) {
    return result.array.use_count() > 1;
  });
}

void Tape::order_inputs() {
  Slot next = ~0;
  bool is_in_order = true;
  for (Slot slot : operands_) {
    is_in_order = is_in_order && slot >= next;
    if (slot == next) --next;
  }
  if (is_in_order && ~next == std::ssize(inputs_)) return;

  std::vector<int> places(inputs_.size(), kNoDonor);
  std::vector<ArrayPtr> all = std::exchange(inputs_, {});
  for (const ArrayPtr& input : all) {
    if (input->tape == id_) input->tape = {};
  }
  for (Slot& slot : operands_) {
    if (slot >= 0) continue;
    places[~slot] = ~use(all[~slot]);
    slot = ~places[~slot];
  }
  for (Result& result : results_) {
    if (result.overwrites != kNoDonor) result.overwrites = places[result.overwrites];
  }
}

void Tape::add_nodes_to(CacheKey& key) const {
  for (const Node& node : nodes_) {
    const auto [low, high] = node.fragment->digest;
    key.add(low, high + static_cast<int64_t>(node.precision), operands(node));
  }
}

uint64_t Tape::fingerprint() const {
  // The key ends with the id of the compile settings, which only this process knows.
  return KeyHash()(key_.view().first(key_.view().size() - 1));
}

void Tape::count_as_queued(bool is_queued) {
  if (std::exchange(is_queued_, is_queued) == is_queued) return;
  const int change = is_queued ? 1 : -1;
  for (const ArrayPtr& input : inputs_) input->queued_references += change;
  for (const Output& output : outputs_) result(output)->queued_references += change;
}

void Tape::seal(const Leaving& leaving) {
  expendable_.clear();
  for (const ArrayPtr& input : inputs_)
    expendable_.push_back(rendezvous_ || holders_of(input) - (leaving ? leaving(*input) : 0) == 1);
  for (Result& result : results_) {
    if (result.array.use_count() == 1) result.array = nullptr;
    if (!result.array || result.overwrites == kNoDonor) continue;
    result.array->tensor = inputs_[result.overwrites]->tensor;
    result.array->shared_tensor = inputs_[result.overwrites]->shared_tensor;
  }
  finish_sealing();
}

void Tape::finish_sealing() {
  input_types_.clear();
  for (const ArrayPtr& input : inputs_) input_types_.push_back(input->type.get());
  for (const Node& node : nodes_) {
    const hlo::Function& function = node.fragment->function;
    for (size_t i = 0; Slot slot : operands(node)) {
      if (slot < 0) input_types_[~slot] = &function.types[function.body.parameters[i]];
      ++i;
    }
  }
  add_nodes_to(key_);
  for (Slot slot = 0; slot < std::ssize(results_); ++slot) {
    if (results_[slot].array) outputs_.push_back({slot});
  }
  if (rendezvous_) {
    key_.add(rendezvous_->chips->hash);
    // The peers count on the launch even if nobody wants its results.
    if (outputs_.empty()) outputs_.push_back({array(nodes_.back().first_result)->slot});
  }
  choose_donors();
  key_.add(inputs_.size());
  for (const Output& output : outputs_) key_.add(int64_t{output.donor} << 32 | output.slot);
  key_.add(settings_.compile->id);
  count_as_queued(true);
}

void Tape::choose_donors() {
  if (std::ranges::count(expendable_, true) == 0) return;
  std::vector<uint8_t>& donatable = flags_ = expendable_;
  const auto donate = [&](int input, Output& output) {
    if (!donatable[input] || *input_types_[input] != type_of(output)) return false;
    donatable[input] = false;
    output.donor = input;
    return true;
  };
  for (Output& output : outputs_) {
    if (const int input = overwritten_by(output); input != kNoDonor) donate(input, output);
  }
  if (rendezvous_) return;
  for (int input = 0; input < std::ssize(inputs_); ++input) {
    if (!donatable[input] || input_types_[input]->bytes() < kLeastUnrelatedDonation) continue;
    for (Output& output : outputs_) {
      if (output.donor == kNoDonor && donate(input, output)) break;
    }
  }
}

std::array<std::unique_ptr<Tape>, 2> Tape::halve() {
  // The open tape may have these arrays too, and finds them by their places.
  std::vector<std::tuple<ArrayPtr, TapeId, Slot>> places;
  std::unordered_set<const Array*> needed_later;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    places.emplace_back(inputs_[i], inputs_[i]->tape, inputs_[i]->slot);
    if (!expendable_[i]) needed_later.insert(inputs_[i].get());
  }
  for (const Output& output : outputs_) {
    places.emplace_back(result(output), result(output)->tape, result(output)->slot);
    needed_later.insert(result(output).get());
  }
  count_as_queued(false);
  const int64_t size = std::ssize(nodes_);
  auto halves = divide(std::array{range(size / 2), range(size / 2, size)});
  for (Tape* half : {halves[1].get(), halves[0].get()}) {
    half->expendable_.clear();
    for (const ArrayPtr& input : half->inputs_)
      half->expendable_.push_back(needed_later.insert(input.get()).second);
    half->finish_sealing();
  }
  for (const auto& [array, tape, slot] : places)
    std::tie(array->tape, array->slot) = std::tie(tape, slot);
  return {std::move(halves[0]), std::move(halves[1])};
}

std::unique_ptr<const Tape> Tape::outline() const {
  auto copy = std::make_unique<Tape>();
  std::tie(copy->settings_, copy->rendezvous_, copy->nodes_, copy->operands_, copy->words_,
           copy->input_types_, copy->outputs_) =
      std::tie(settings_, rendezvous_, nodes_, operands_, words_, input_types_, outputs_);
  return copy;
}

std::vector<std::unique_ptr<Tape>> Tape::divide(std::span<const Part> parts,
                                                const Replacements& replacements) {
  std::vector<std::unique_ptr<Tape>> tapes;
  // Where each result has moved to.
  std::vector<std::pair<Tape*, Slot>> homes(results_.size());
  std::vector<Slot> slots;
  std::vector<int32_t> words;
  for (const Part& part : parts) {
    Tape& tape = *tapes.emplace_back(std::make_unique<Tape>());
    tape.settings_ = settings_;
    for (int64_t index : part) {
      const Node& node = nodes_[index];
      slots.clear();
      for (Slot slot : operands(node)) {
        const auto [home, there] = slot < 0 ? std::pair(this, slot) : homes[slot];
        slots.push_back(home == &tape ? there : tape.use(home->array(there)));
      }
      const hlo::Fragment& fragment = *node.fragment;
      const auto own = std::span(words_).subspan(node.first_word, fragment.word_count);
      words.assign(own.begin(), own.end());
      const padding::Padded* padded = replacements.empty() ? nullptr : replacements[index].get();
      if (padded != nullptr) words.insert(words.end(), padded->words.begin(), padded->words.end());
      const Slot first = tape.record(*node.op, padded != nullptr ? padded->fragment : node.fragment,
                                     slots, words, node.precision);
      if (rendezvous_ && is_collective(node)) tape.rendezvous_ = rendezvous_;
      Node& copy = tape.nodes_.back();
      std::tie(copy.call, copy.list_call, copy.thread, copy.line, copy.history, copy.view) =
          std::tie(node.call, node.list_call, node.thread, node.line, node.history, node.view);
      for (Slot i = 0; i < std::ssize(fragment.results); ++i) {
        Result& old = results_[node.first_result + i];
        homes[node.first_result + i] = {&tape, first + i};
        if (old.array) std::tie(old.array->tape, old.array->slot) = std::pair(tape.id_, first + i);
        tape.results_[first + i].array = std::move(old.array);
        if (old.overwrites != kNoDonor) {
          // The tensor's last value may be one that an earlier part has written.
          for (size_t k = 0; Slot slot : operands(node)) {
            const Slot here = slots[k++];
            if (slot >= 0 && results_[slot].overwrites == old.overwrites)
              tape.results_[first + i].overwrites =
                  here < 0 ? ~here : tape.results_[here].overwrites;
          }
          tape.overwrite(*inputs_[old.overwrites], first + i);
        }
        if (!old.created_as) continue;
        const auto [home, there] = homes[*old.created_as];
        if (home == &tape) {
          tape.results_[first + i].created_as = there;
        } else if (const Array* start = home->handle(there)) {
          tape.overwrite(*start, first + i);
        }
      }
    }
  }
  clear();
  return tapes;
}

}  // namespace systole::trace

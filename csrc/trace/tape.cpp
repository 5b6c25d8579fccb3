#include "trace/tape.h"

#include <algorithm>

namespace systole::trace {
namespace {

// Below this, taking over an unrelated buffer saves less than another variant of a program costs.
constexpr int64_t kLeastUnrelatedDonation = 1 << 20;

std::atomic<int64_t> last_id = 0;

}  // namespace

void Tape::clear() {
  id_ = {++last_id};
  has_checks_ = has_new_checks_ = false;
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
                    static_cast<uint32_t>(words_.size()), first, context.list_call, context.thread,
                    context.line});
  operands_.insert(operands_.end(), operands.begin(), operands.end());
  words_.insert(words_.end(), words.begin(), words.end());
  return first;
}

ArrayPtr Tape::array(Slot slot) {
  if (slot < 0) return inputs_[~slot];
  Result& result = results_[slot];
  if (!result.array) {
    result.array = std::make_shared<Array>(*result.type);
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
    if (!input->launch && input.use_count() == 1) bytes += input->type->bytes();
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

void Tape::drop_unused_inputs() {
  std::vector<bool>& used = flags_;
  used.assign(inputs_.size(), false);
  for (Slot slot : operands_) {
    if (slot < 0) used[~slot] = true;
  }
  if (std::ranges::find(used, false) == used.end()) return;

  std::vector<int> places(inputs_.size(), kNoDonor);
  std::vector<ArrayPtr> all = std::exchange(inputs_, {});
  for (const ArrayPtr& input : all) {
    if (input->tape == id_) input->tape = {};
  }
  for (size_t i = 0; i < all.size(); ++i) {
    if (used[i]) places[i] = ~use(all[i]);
  }
  for (Slot& slot : operands_) slot = slot < 0 ? ~places[~slot] : slot;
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

void Tape::seal(const Leaving& leaving) {
  outputs_.clear();
  key_.clear();
  add_nodes_to(key_);
  for (Slot slot = 0; slot < std::ssize(results_); ++slot) {
    if (!is_wanted(slot)) continue;
    outputs_.push_back({slot});
    const Result& result = results_[slot];
    if (result.overwrites != kNoDonor) result.array->tensor = inputs_[result.overwrites]->tensor;
  }
  if (rendezvous_) {
    key_.add(rendezvous_->replicas->hash);
    // The peers count on the launch even if nobody wants its results.
    if (outputs_.empty()) outputs_.push_back({array(nodes_.back().first_result)->slot});
  }
  choose_donors(leaving);
  key_.add(inputs_.size());
  for (const Output& output : outputs_) key_.add(int64_t{output.donor} << 32 | output.slot);
  key_.add(settings_.compile->id);
}

void Tape::choose_donors(const Leaving& leaving) {
  std::vector<bool>& donatable = flags_;
  donatable.clear();
  for (const ArrayPtr& input : inputs_)
    donatable.push_back(rendezvous_ || input.use_count() - (leaving ? leaving(*input) : 0) == 1);
  const auto donate = [&](int input, Output& output) {
    if (!donatable[input] || inputs_[input]->stored() != result(output)->stored()) return false;
    donatable[input] = false;
    output.donor = input;
    return true;
  };
  for (Output& output : outputs_) {
    const int input = results_[output.slot].overwrites;
    if (input != kNoDonor) donate(input, output);
  }
  if (rendezvous_) return;
  for (int input = 0; input < std::ssize(inputs_); ++input) {
    if (!donatable[input] || inputs_[input]->stored().bytes() < kLeastUnrelatedDonation) continue;
    for (Output& output : outputs_) {
      if (output.donor == kNoDonor && donate(input, output)) break;
    }
  }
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
      Node& copy = tape.nodes_.back();
      std::tie(copy.list_call, copy.thread, copy.line, copy.view) =
          std::tie(node.list_call, node.thread, node.line, node.view);
      for (Slot i = 0; i < std::ssize(fragment.results); ++i) {
        Result& old = results_[node.first_result + i];
        homes[node.first_result + i] = {&tape, first + i};
        if (old.array) std::tie(old.array->tape, old.array->slot) = std::pair(tape.id_, first + i);
        tape.results_[first + i].array = std::move(old.array);
        if (old.overwrites != kNoDonor) tape.overwrite(*inputs_[old.overwrites], first + i);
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

#include "dynamic/family.h"

#include <algorithm>

#include "dynamic/thresholds.h"

namespace systole::dynamic {
namespace {

uint64_t mixed(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

uint64_t sizes_of(const Tape& tape) {
  uint64_t hash = 0;
  for (const Node& node : tape.nodes()) hash = mixed(hash, node.fragment->skeleton->hash);
  return hash;
}

std::atomic<int64_t> last_tensor = 0;

}  // namespace

uint64_t structure_of(const Tape& tape) {
  uint64_t hash = tape.inputs().size();
  for (const Node& node : tape.nodes()) {
    hash = mixed(hash, node.fragment->skeleton->structure);
    for (Slot slot : tape.operands(node)) hash = mixed(hash, static_cast<uint32_t>(slot));
  }
  return hash;
}

void Family::start(const Tape& tape, Cut cut) {
  std::vector<Input> inputs = std::move(inputs_);
  *this = Family(*memos_);
  inputs_ = std::move(inputs);
  for (const Node& node : tape.nodes()) {
    members_.push_back({node.fragment->skeleton});
    first_words_.push_back(node.first_word);
  }
  words_ = tape.words();
  division_ = division_of(tape, cut, *memos_);
  first_ = last_ = sizes_of(tape);
}

// A second model of one kind runs the same ops at other sizes, which then stay as they are.
bool Family::is_another_model(const Tape& tape) {
  inputs_.resize(tape.inputs().size());
  const std::vector<bool> overwritten = tape.overwritten_inputs();
  int64_t lasting = 0, replaced = 0;
  bool resized = false;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Input& old = inputs_[i];
    Array& array = *tape.inputs()[i];
    // An optimizer's first step runs once for each model.
    const bool updated = array.tensor && overwritten[i];
    if (!array.tensor) array.tensor = {++last_tensor};
    const bool same = array.tensor == old.tensor;
    lasting += old.lasting ? 1 : 0;
    if (old.lasting && !same) {
      ++replaced;
      resized = resized || *array.type != *old.type;
    }
    if (!same) old = {array.tensor, array.type};
    old.lasting = same || updated;
  }
  return resized && lasting >= kLeastWeights && 2 * replaced > lasting;
}

Dims Family::changed_scalars(const Tape& tape, const Node& node) const {
  Dims changed;
  auto first = words_.begin() + first_words_[&node - tape.nodes().data()];
  auto now = tape.words().begin() + node.first_word;
  for (int64_t i = 0; const hlo::ScalarSlot& slot : node.fragment->scalars) {
    const int count = hlo::word_count(slot.dtype);
    if (slot.folding != hlo::Folding::never && !std::equal(now, now + count, first))
      changed.push_back(i);
    first += count;
    now += count;
    ++i;
  }
  return changed;
}

bool Family::observe(const Tape& tape, Cut cut) {
  const uint64_t sizes = sizes_of(tape);
  repeats_ = sizes == std::exchange(last_, sizes) ? repeats_ + 1 : 0;
  // Tapes are told apart by a hash, so another length is unlikely but possible.
  if (is_another_model(tape) || members_.size() != tape.nodes().size() ||
      (varies_ && repeats_ >= kSettledRuns)) {
    start(tape, cut);
    return false;
  }
  if (!varies_ && sizes == first_) return false;
  if (std::exchange(assumed_, false)) {
    for (Member& member : members_) member.now = nullptr;
  }
  for (size_t i = 0; i < members_.size(); ++i) {
    Member& member = members_[i];
    const Node& node = tape.nodes()[i];
    const Dims changed = changed_scalars(tape, node);
    if (!member.now && changed.empty() && node.fragment->skeleton->hash == member.first->hash)
      continue;
    member.now =
        padding::compare(*node.fragment, *member.first, member.now.get(), changed, *memos_);
    varies_ = varies_ || !member.now->sizes.empty();
  }
  return varies_ && sizes != first_;
}

void Family::assume(const Tape& tape, const std::set<int64_t>& sizes) {
  assumed_ = true;
  for (size_t i = 0; i < members_.size(); ++i) {
    const Node& node = tape.nodes()[i];
    // An offset such as that of the last position.
    Dims offsets;
    auto word = tape.words().begin() + node.first_word;
    for (int64_t slot = 0; const hlo::ScalarSlot& scalar : node.fragment->scalars) {
      if (scalar.folding == hlo::Folding::always && sizes.contains(*word)) offsets.push_back(slot);
      word += hlo::word_count(scalar.dtype);
      ++slot;
    }
    members_[i].now = padding::guess(*node.fragment, sizes, offsets, *memos_);
  }
}

}  // namespace systole::dynamic

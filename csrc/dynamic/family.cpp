#include "dynamic/family.h"

#include <algorithm>

#include "dynamic/guess.h"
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
  const bool has_started = !skeletons_.empty();
  *this = Family(*memos_);
  has_restarted_ = has_started;
  inputs_ = std::move(inputs);
  for (const Node& node : tape.nodes()) {
    skeletons_.push_back(node.fragment->skeleton);
    first_words_.push_back(node.first_word);
  }
  for (const ArrayPtr& input : tape.inputs()) first_types_.push_back(input->type);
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

// Among several sizes that vary, one may well be the same twice.
bool Family::keeps_guesses(const Tape& tape) {
  std::erase_if(open_clues_, [&](const Clue& clue) {
    return runs_ > kRunsToConfirm || !clue.place || number_at(tape, *clue.place) != clue.size;
  });
  return !open_clues_.empty();
}

void Family::compare(const Tape& tape) {
  const bool keeps = keeps_guesses(tape);
  VaryingSizes now(std::ssize(skeletons_), runs_);
  std::unordered_map<Dims, int64_t, KeyHash> kinds;
  Dims key;
  for (int64_t i = 0; i < std::ssize(skeletons_); ++i) {
    const hlo::Fragment& fragment = *tape.nodes()[i].fragment;
    const hlo::Skeleton& first = *skeletons_[i];
    const int64_t earlier = sizes_.kind_of(i);
    const Dims changed = changed_scalars(tape, tape.nodes()[i]);
    if (earlier == VaryingSizes::kNoKind && changed.empty() &&
        fragment.skeleton->hash == first.hash)
      continue;
    key = {earlier, static_cast<int64_t>(first.hash), fragment.digest[0], fragment.digest[1]};
    key.insert(key.end(), changed.begin(), changed.end());
    const auto [kind, is_new] = kinds.try_emplace(key);
    if (is_new) {
      const padding::Variation* before =
          earlier == VaryingSizes::kNoKind ? nullptr : sizes_.kinds()[earlier].variation.get();
      kind->second =
          now.add_kind(padding::compare(fragment, first, before, keeps, changed, *memos_), first,
                       sizes_, earlier);
    }
    now.set_kind(i, kind->second);
  }
  now.finish(sizes_);
  sizes_ = std::move(now);
  history.renumber(sizes_);
}

bool Family::observe(const Tape& tape, Cut cut) {
  const uint64_t sizes = sizes_of(tape);
  repeats_ = sizes == std::exchange(last_, sizes) ? repeats_ + 1 : 0;
  // Tapes are told apart by a hash, so another length is unlikely but possible.
  if (is_another_model(tape) || skeletons_.size() != tape.nodes().size() ||
      ((varies_ || assumed_ != 0) && repeats_ >= kSettledRuns)) {
    start(tape, cut);
    return false;
  }
  ++runs_;
  if (sizes == first_) ++runs_at_first_;
  if (!varies_ && sizes == first_) return false;
  varies_ = true;
  compare(tape);
  return sizes != first_ || started_padded_ || runs_ > kMostRunsPerExactRun * runs_at_first_;
}

void Family::assume(const Tape& tape, const Clues& clues) {
  uint64_t hash = 1;
  for (const Clue& clue : clues) {
    const Place place = clue.place.value_or(Place());
    hash = mixed(mixed(mixed(hash, place.node), place.offset), clue.size);
  }
  if (std::exchange(assumed_, hash) == hash) return;
  started_padded_ = started_padded_ || runs_ == 1;
  open_clues_ = clues;
  const VaryingSizes none;
  sizes_ = VaryingSizes(std::ssize(skeletons_), runs_);
  std::unordered_map<const padding::Variation*, int64_t> kinds;
  for (int64_t i = 0;
       const padding::VariationPtr& variation : guess_variations(tape, clues, *memos_)) {
    if (variation) {
      const auto [kind, is_new] = kinds.try_emplace(variation.get());
      if (is_new)
        kind->second = sizes_.add_kind(variation, *skeletons_[i], none, VaryingSizes::kNoKind);
      sizes_.set_kind(i, kind->second);
    }
    ++i;
  }
  sizes_.finish(none);
  history.renumber(sizes_);
}

}  // namespace systole::dynamic

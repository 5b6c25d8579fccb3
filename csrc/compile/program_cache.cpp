#include "compile/program_cache.h"

#include <algorithm>

namespace systole::graph {
namespace {

// The host memory that a loaded program takes is not reported, so it is estimated from the text.
constexpr int64_t kBytesPerProgram = 128 << 10;
constexpr int64_t kBytesPerLine = 4 << 10;
// This also keeps the CPU plugin's code under half of Linux's limit of 65,530 memory mappings.
constexpr int64_t kCapacityBytes = 512 << 20;
constexpr int64_t kMostLinesOnTrial = 200;
constexpr size_t kMostOnTrial = 256, kMostDropped = 1 << 16;
constexpr size_t kMostOpsNamed = 40;

std::string ops_of(const Tape& tape) {
  std::unordered_set<const Op*> named;
  std::string text;
  for (const Node& node : tape.nodes()) {
    if (!named.insert(node.op).second) continue;
    if (named.size() > kMostOpsNamed) return text + " and others";
    text.append(text.empty() ? "" : ", ").append(node.op->name);
  }
  return text;
}

}  // namespace

// The program with the tape's key, whatever numbers it has built in.
ProgramPtr ProgramCache::touch(const Tape& tape) {
  const auto found = by_key_.find(tape.key());
  if (found == by_key_.end()) return nullptr;
  const Entries::iterator entry = found->second;
  kept_.splice(kept_.begin(), list_of(*entry), entry);
  entry->on_trial = false;
  return entry->program;
}

ProgramPtr ProgramCache::find(const Tape& tape) {
  const std::lock_guard lock(mutex_);
  ProgramPtr program = touch(tape);
  return program && program->words.fits(tape) ? program : nullptr;
}

Miss ProgramCache::describe_miss(const Tape& tape, Cut cut) {
  const std::lock_guard lock(mutex_);
  return {tape, cut, ++last_number_, by_key_.contains(tape.key())};
}

ProgramPtr ProgramCache::create(const Tape& tape, int64_t number, const std::string& users_line) {
  const std::lock_guard lock(mutex_);
  ProgramPtr earlier = touch(tape);
  if (earlier && earlier->words.fits(tape)) return earlier;
  if (earlier) remove(kept_.begin());
  auto program =
      std::make_shared<Program>(number, WordPlan(tape, earlier ? &earlier->words : nullptr));
  program->description =
      concat("program ", number, ", made for ", users_line, ", of ", ops_of(tape));
  hlo::library::ModuleText text = program_text(tape, program->words, /*here=*/true);
  add(tape, program, std::ranges::count(text.with_definitions(), '\n'));
  pjrt::Options options = option_sets_[tape.key().back()];
  if (tape.meeting() && !tape.meeting()->team->absent)
    options[pjrt::kReplicaChips] = tape.meeting()->team->chips;
  compiler_.start(program, std::move(text), std::move(options));
  return program;
}

void ProgramCache::add(const Tape& tape, ProgramPtr program, int64_t lines) {
  const int64_t weight = kBytesPerProgram + kBytesPerLine * lines;
  const auto end_oldest_trial = [&] {
    if (dropped_.size() >= kMostDropped) dropped_.clear();
    dropped_.insert(WordsHash()(on_trial_.back().key));
    remove(std::prev(on_trial_.end()));
  };
  while (!by_key_.empty() && weight_ + weight > kCapacityBytes) {
    if (on_trial_.empty()) {
      remove(std::prev(kept_.end()));
    } else {
      end_oldest_trial();
    }
  }
  const bool on_trial = lines <= kMostLinesOnTrial && dropped_.erase(WordsHash()(tape.key())) == 0;
  Entries& entries = on_trial ? on_trial_ : kept_;
  entries.push_front({tape.key(), std::move(program), weight, on_trial});
  by_key_.emplace(entries.front().key, entries.begin());
  weight_ += weight;
  if (on_trial_.size() > kMostOnTrial) end_oldest_trial();
}

ProgramPtr ProgramCache::remove(Entries::iterator entry) {
  ProgramPtr program = std::move(entry->program);
  weight_ -= entry->weight;
  by_key_.erase(entry->key);
  list_of(*entry).erase(entry);
  return program;
}

void ProgramCache::set_options(const pjrt::Options& options) {
  const std::lock_guard lock(mutex_);
  const int64_t id = std::ranges::find(option_sets_, options) - option_sets_.begin();
  if (id == std::ssize(option_sets_)) option_sets_.push_back(options);
  options_id_ = id;
}

void ProgramCache::clear() {
  const std::lock_guard lock(mutex_);
  while (!by_key_.empty()) remove(by_key_.begin()->second);
}

}  // namespace systole::graph

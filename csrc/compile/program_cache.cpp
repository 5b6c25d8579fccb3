#include "compile/program_cache.h"

#include <algorithm>

namespace systole::compile {
namespace {

// The host memory that a loaded program takes is not reported, so it is estimated from its length.
constexpr int64_t kBytesPerProgram = 128 << 10;
constexpr int64_t kBytesPerLine = 4 << 10;
// This also keeps the CPU plugin's code under half of Linux's limit of 65,530 memory mappings.
constexpr int64_t kBudgetBytes = 512 << 20;
constexpr int64_t kMostLinesOnProbation = 200;
constexpr size_t kMostOnProbation = 256, kMostDropped = 1 << 16;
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

// About as many as its text will have.
int64_t lines_of(const Tape& tape) {
  int64_t lines = 0;
  Source library;
  for (const Node& node : tape.nodes()) {
    const hlo::Function& function = node.fragment->function;
    lines += std::ssize(function.types) - std::ssize(function.body.parameters);
    library.callees.merge(hlo::library::callees(function));
  }
  return lines + std::ranges::count(library.plain(), '\n');
}

// Each change folds or shares less than the plan before it, so this ends.
ScalarPlan plan_for_all(ScalarPlan plan, const Tape& first, std::span<const Tape* const> alike) {
  for (;;) {
    const auto misfit = std::ranges::find_if(alike, [&](auto* tape) { return !plan.fits(*tape); });
    if (misfit == alike.end() && plan.fits(first)) return plan;
    plan = ScalarPlan(misfit == alike.end() ? first : **misfit, &plan);
  }
}

}  // namespace

// The program with the tape's key, whatever scalars it has folded in.
ProgramPtr ProgramCache::touch(const Tape& tape) {
  const auto found = by_key_.find(tape.key().view());
  if (found == by_key_.end()) return nullptr;
  const Entries::iterator entry = found->second;
  kept_.splice(kept_.begin(), list_of(*entry), entry);
  entry->on_probation = false;
  return entry->program;
}

ProgramPtr ProgramCache::find(const Tape& tape) {
  const std::lock_guard lock(mutex_);
  ProgramPtr program = touch(tape);
  return program && program->scalars.fits(tape) ? program : nullptr;
}

ProgramId ProgramCache::new_id() {
  const std::lock_guard lock(mutex_);
  return ++last_id_;
}

observe::Miss ProgramCache::describe_miss(const Tape& tape, Cut cut) {
  const std::lock_guard lock(mutex_);
  return {tape, cut, ++last_id_, by_key_.contains(tape.key().view())};
}

ProgramPtr ProgramCache::create(const Tape& tape, std::span<const Tape* const> alike, ProgramId id,
                                const std::string& users_line,
                                const std::function<void(ProgramPtr)>& start) {
  const std::lock_guard lock(mutex_);
  ProgramPtr earlier = touch(tape);
  if (earlier && earlier->scalars.fits(tape)) return earlier;
  if (earlier) remove(kept_.begin());
  auto program = std::make_shared<Program>(
      id, plan_for_all(ScalarPlan(tape, earlier ? &earlier->scalars : nullptr), tape, alike));
  program->description = concat("program ", id, ", made for ", users_line, ", of ", ops_of(tape));
  program->users_line = users_line;
  add(tape, program);
  start(program);
  return program;
}

void ProgramCache::add(const Tape& tape, ProgramPtr program) {
  const int64_t lines = lines_of(tape);
  const int64_t bytes = kBytesPerProgram + kBytesPerLine * lines;
  const auto end_oldest_probation = [&] {
    if (dropped_.size() >= kMostDropped) dropped_.clear();
    dropped_.insert(KeyHash()(on_probation_.back().key.view()));
    remove(std::prev(on_probation_.end()));
  };
  while (!by_key_.empty() && bytes_ + bytes > kBudgetBytes) {
    if (on_probation_.empty()) {
      remove(std::prev(kept_.end()));
    } else {
      end_oldest_probation();
    }
  }
  const bool on_probation =
      lines <= kMostLinesOnProbation && dropped_.erase(KeyHash()(tape.key().view())) == 0;
  Entries& entries = on_probation ? on_probation_ : kept_;
  entries.push_front({tape.key(), std::move(program), bytes, on_probation});
  by_key_.emplace(entries.front().key.view(), entries.begin());
  bytes_ += bytes;
  if (on_probation_.size() > kMostOnProbation) end_oldest_probation();
}

void ProgramCache::remove(Entries::iterator entry) {
  bytes_ -= entry->bytes;
  by_key_.erase(entry->key.view());
  list_of(*entry).erase(entry);
}

std::vector<ProgramPtr> ProgramCache::programs() {
  const std::lock_guard lock(mutex_);
  std::vector<ProgramPtr> compiled;
  for (const auto& [key, entry] : by_key_) {
    if (entry->program->compiled.is_set()) compiled.push_back(entry->program);
  }
  return compiled;
}

void ProgramCache::forget_failures() {
  const std::lock_guard lock(mutex_);
  for (auto next = by_key_.begin(); next != by_key_.end();) {
    const Entries::iterator entry = (next++)->second;
    if (entry->program->compiled.is_set() && entry->program->error) remove(entry);
  }
}

void ProgramCache::clear() {
  const std::lock_guard lock(mutex_);
  while (!by_key_.empty()) remove(by_key_.begin()->second);
}

}  // namespace systole::compile

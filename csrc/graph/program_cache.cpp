#include "graph/program_cache.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace systole::graph {
namespace {

// The host memory that a loaded program takes is not reported, so it is estimated from the text.
constexpr int64_t kBytesPerProgram = 128 << 10;
constexpr int64_t kBytesPerLine = 4 << 10;
// This also keeps the CPU plugin's code under half of Linux's limit of 65,530 memory mappings.
constexpr int64_t kCapacityBytes = 512 << 20;
constexpr int64_t kMostLinesOnTrial = 200;
constexpr size_t kMostOnTrial = 256, kMostDropped = 1 << 16;

std::string summarize_ops(const Tape& tape) {
  std::vector<const Op*> seen;
  std::string text;
  for (const Node& node : tape.nodes()) {
    if (std::ranges::find(seen, node.op) != seen.end()) continue;
    if (seen.size() == 8) return text + ", ...";
    text.append(seen.empty() ? "" : ", ").append(node.op->name);
    seen.push_back(node.op);
  }
  return text;
}

}  // namespace

ProgramPtr ProgramCache::get(const Tape& tape, Cut cut) {
  const std::lock_guard lock(mutex_);
  ProgramPtr earlier;
  if (const auto found = by_key_.find(tape.key()); found != by_key_.end()) {
    const Entries::iterator entry = found->second;
    kept_.splice(kept_.begin(), list_of(*entry), entry);
    entry->on_trial = false;
    if (entry->program->words.fits(tape)) return entry->program;
    earlier = remove(entry);
  }

  auto program = std::make_shared<Program>(WordPlan(tape, earlier ? &earlier->words : nullptr));
  std::string text = program_text(tape, program->words);
  add(tape, program, std::ranges::count(text, '\n'));

  const char* reason =
      earlier ? "an offset or coefficient changed, and is passed at run time from now on"
              : "new ops, shapes, dtypes or live results";
  compile(program, std::move(text), option_sets_[tape.key().back()],
          {++metrics().compiles, reason, cut, tape.nodes().size(), summarize_ops(tape)});
  return program;
}

void ProgramCache::add(const Tape& tape, ProgramPtr program, int64_t lines) {
  const int64_t weight = kBytesPerProgram + kBytesPerLine * lines;
  while (!by_key_.empty() && weight_ + weight > kCapacityBytes) {
    remove(std::prev((on_trial_.empty() ? kept_ : on_trial_).end()));
  }
  const bool on_trial = lines <= kMostLinesOnTrial && dropped_.erase(WordsHash()(tape.key())) == 0;
  Entries& entries = on_trial ? on_trial_ : kept_;
  entries.push_front({tape.key(), std::move(program), weight, on_trial});
  by_key_.emplace(entries.front().key, entries.begin());
  weight_ += weight;
  if (on_trial_.size() > kMostOnTrial) {
    if (dropped_.size() >= kMostDropped) dropped_.clear();
    dropped_.insert(WordsHash()(on_trial_.back().key));
    remove(std::prev(on_trial_.end()));
  }
}

void ProgramCache::compile(ProgramPtr program, std::string text, const pjrt::Options& options,
                           CompileRecord record) {
  if (!dump_directory_.empty()) {
    std::ofstream(concat(dump_directory_, "/program-", getpid(), "-", record.number, ".mlir"))
        << text;
  }
  std::erase_if(compiling_, [](const ProgramPtr& other) { return other->compiled.is_set(); });
  compiling_.push_back(program);
  // On a thread, so that the caller can wait without its locks and be interrupted.
  std::thread([this, program = std::move(program), text = std::move(text), options,
               record = std::move(record)]() mutable {
    const auto start = std::chrono::steady_clock::now();
    try {
      program->executable = client_.compile(std::move(text), options);
      program->footprint = program->executable.executable().footprint();
    } catch (const Error& error) {
      if (!program->executable) program->error = error;
    } catch (const std::exception& error) {
      program->error = Error(ErrorKind::runtime, error.what());
    }
    const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start;
    metrics().compile_nanoseconds += elapsed.count();
    record.seconds = std::chrono::duration<double>(elapsed).count();
    metrics().log(std::move(record));
    program->compiled.set();
  }).detach();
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

void ProgramCache::set_dump_directory(std::string path) {
  const std::lock_guard lock(mutex_);
  dump_directory_ = std::move(path);
}

void ProgramCache::wait_for_compiles() {
  std::unique_lock lock(mutex_);
  const std::vector<ProgramPtr> programs = compiling_;
  lock.unlock();
  for (const ProgramPtr& program : programs) program->compiled.wait();
}

void ProgramCache::clear() {
  const std::lock_guard lock(mutex_);
  while (!by_key_.empty()) remove(by_key_.begin()->second);
}

}  // namespace systole::graph

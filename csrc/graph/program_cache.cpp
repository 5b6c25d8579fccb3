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
constexpr int64_t kCapacityBytes = 512 << 20;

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
    entries_.splice(entries_.begin(), entries_, found->second);
    if (entries_.front().program->words.fits(tape)) return entries_.front().program;
    earlier = remove(entries_.begin());
  }

  auto program = std::make_shared<Program>(WordPlan(tape, earlier ? &earlier->words : nullptr));
  std::string text = program_text(tape, program->words);
  const int64_t weight = kBytesPerProgram + kBytesPerLine * std::ranges::count(text, '\n');
  while (!entries_.empty() && weight_ + weight > kCapacityBytes) remove(std::prev(entries_.end()));
  entries_.push_front({tape.key(), program, weight});
  by_key_.emplace(entries_.front().key, entries_.begin());
  weight_ += weight;

  const char* reason =
      earlier ? "an offset or coefficient changed, and is passed at run time from now on"
              : "new ops, shapes, dtypes or live results";
  compile(program, std::move(text), option_sets_[tape.key().back()],
          {++metrics().compiles, reason, cut, tape.nodes().size(), summarize_ops(tape)});
  return program;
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
  entries_.erase(entry);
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
  while (!entries_.empty()) remove(entries_.begin());
}

}  // namespace systole::graph

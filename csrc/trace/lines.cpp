#include "trace/lines.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <unordered_map>

#include "trace/context.h"

namespace systole::trace::lines {
namespace {

constexpr size_t kMostLines = 1 << 14, kMostHistories = 1 << 17;
constexpr int64_t kMostQuestions = 1 << 16, kQuestionsPerProgram = 1 << 10;

struct State {
  std::function<hlo::SourceLine()> finder;
  std::atomic<int64_t> questions = kMostQuestions;
  std::mutex mutex;
  std::set<hlo::SourceLine> known;
  std::unordered_map<History, const hlo::SourceLine*> by_history;
};
State& state = *new State;

thread_local std::vector<History> wanted;

const hlo::SourceLine* ask() {
  if (state.questions <= 0) return nullptr;
  --state.questions;
  return current();
}

void assign(std::span<const History> histories, const hlo::SourceLine* line) {
  if (line == nullptr) return;
  const std::lock_guard lock(state.mutex);
  if (state.by_history.size() >= kMostHistories) state.by_history.clear();
  for (const History history : histories) {
    if (history != 0) state.by_history[history] = line;
  }
}

}  // namespace

void set_finder(std::function<hlo::SourceLine()> finder) { state.finder = std::move(finder); }

const hlo::SourceLine* current() {
  if (!state.finder) return nullptr;
  const hlo::SourceLine line = state.finder();
  const std::lock_guard lock(state.mutex);
  if (state.known.size() >= kMostLines && !state.known.contains(line)) return nullptr;
  return &*state.known.insert(line).first;
}

void want(History history) {
  if (state.questions <= 0) return;
  wanted.push_back(history);
  context.wants_lines = true;
}

void note_wanted() {
  context.wants_lines = false;
  note(std::exchange(wanted, {}));
}

void note(std::span<const History> histories) {
  if (!histories.empty()) assign(histories, ask());
}

History here() {
  const hlo::SourceLine* const line = ask();
  const auto history = reinterpret_cast<History>(line);
  assign({&history, 1}, line);
  return history;
}

void allow_more() {
  state.questions = std::min(state.questions + kQuestionsPerProgram, kMostQuestions);
}

const hlo::SourceLine* of(History history) {
  const std::lock_guard lock(state.mutex);
  const auto found = state.by_history.find(history);
  return found == state.by_history.end() ? nullptr : found->second;
}

}  // namespace systole::trace::lines

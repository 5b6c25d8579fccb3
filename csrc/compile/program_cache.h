#pragma once

#include <list>
#include <unordered_map>
#include <unordered_set>

#include "base/hash.h"
#include "compile/compiler.h"
#include "observe/observer.h"

namespace systole::graph {

// Keeps the programs that were used most recently. All of a client's devices share it.
class ProgramCache {
 public:
  explicit ProgramCache(Compiler& compiler) : compiler_(compiler) {}

  // The program for a sealed tape, if there is one. It may still be compiling.
  ProgramPtr find(const Tape& tape);
  Miss describe_miss(const Tape& tape, Cut cut);
  // Starts to compile it, unless another device just has.
  ProgramPtr create(const Tape& tape, int64_t number, const std::string& users_line);

  // XLA's options for the tapes that are sealed from now on.
  void set_options(const pjrt::Options& options);
  int64_t options_id() const { return options_id_.load(std::memory_order_relaxed); }

  void clear();

 private:
  struct Entry {
    std::vector<int64_t> key;
    ProgramPtr program;
    int64_t weight;
    bool on_trial;
  };
  using Entries = std::list<Entry>;

  ProgramPtr touch(const Tape& tape);
  void add(const Tape& tape, ProgramPtr program, int64_t lines);
  Entries& list_of(const Entry& entry) { return entry.on_trial ? on_trial_ : kept_; }
  ProgramPtr remove(Entries::iterator entry);

  Compiler& compiler_;
  std::mutex mutex_;
  // The most recently used is first. Small programs are on trial until their second use, so that a
  // stream of one-off shapes takes little memory.
  Entries kept_, on_trial_;
  // Hashes of the keys that were dropped from their trial. If one returns, it is kept.
  std::unordered_set<size_t> dropped_;
  std::unordered_map<std::span<const int64_t>, Entries::iterator, WordsHash, WordsEqual> by_key_;
  int64_t weight_ = 0;
  std::vector<pjrt::Options> option_sets_{1};
  std::atomic<int64_t> options_id_ = 0;
  int64_t last_number_ = 0;
};

}  // namespace systole::graph

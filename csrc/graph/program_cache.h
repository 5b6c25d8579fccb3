#pragma once

#include <list>
#include <unordered_map>
#include <unordered_set>

#include "base/hash.h"
#include "graph/metrics.h"
#include "graph/program.h"
#include "pjrt/client.h"

namespace systole::graph {

// Compiles programs, and keeps the ones used most recently. All of a client's devices share it.
class ProgramCache {
 public:
  explicit ProgramCache(const pjrt::Client& client) : client_(client) {}

  // The program for a sealed tape. It may still be compiling, on a thread of its own.
  ProgramPtr get(const Tape& tape, Cut cut);

  // XLA's options for the tapes that are sealed from now on.
  void set_options(const pjrt::Options& options);
  int64_t options_id() const { return options_id_.load(std::memory_order_relaxed); }
  // Where to write each program's text as it is compiled; nowhere if empty.
  void set_dump_directory(std::string path);

  void wait_for_compiles();
  void clear();

 private:
  struct Entry {
    std::vector<int64_t> key;
    ProgramPtr program;
    int64_t weight;
    bool on_trial;
  };
  using Entries = std::list<Entry>;

  void compile(ProgramPtr program, std::string text, const pjrt::Options& options,
               CompileRecord record);
  void add(const Tape& tape, ProgramPtr program, int64_t lines);
  Entries& list_of(const Entry& entry) { return entry.on_trial ? on_trial_ : kept_; }
  ProgramPtr remove(Entries::iterator entry);

  const pjrt::Client& client_;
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
  std::string dump_directory_;
  std::vector<ProgramPtr> compiling_;
};

}  // namespace systole::graph

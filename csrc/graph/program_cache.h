#pragma once

#include <list>
#include <unordered_map>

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
  };
  using Entries = std::list<Entry>;

  void compile(ProgramPtr program, std::string text, const pjrt::Options& options,
               CompileRecord record);
  ProgramPtr remove(Entries::iterator entry);

  const pjrt::Client& client_;
  std::mutex mutex_;
  Entries entries_;  // The most recently used is first.
  std::unordered_map<std::span<const int64_t>, Entries::iterator, WordsHash, WordsEqual> by_key_;
  int64_t weight_ = 0;
  std::vector<pjrt::Options> option_sets_{1};
  std::atomic<int64_t> options_id_ = 0;
  std::string dump_directory_;
  std::vector<ProgramPtr> compiling_;
};

}  // namespace systole::graph

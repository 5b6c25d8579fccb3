#pragma once

#include <list>
#include <unordered_map>
#include <unordered_set>

#include "compile/program.h"
#include "observe/listener.h"

namespace systole::compile {

// Keeps the programs that were used most recently. All of a client's devices share it.
class ProgramCache {
 public:
  // The program for a sealed tape, if there is one. It may still be compiling.
  ProgramPtr find(const Tape& tape);
  ProgramId new_id();
  observe::Miss describe_miss(const Tape& tape, Cut cut);
  // Calls `start` to have it compiled, unless another thread just has. It will also serve the
  // `alike` tapes, which have the same key.
  ProgramPtr create(const Tape& tape, std::span<const Tape* const> alike, ProgramId id,
                    const std::string& users_line, const std::function<void(ProgramPtr)>& start);
  // Of those that are compiled.
  std::vector<ProgramPtr> programs();
  // So that they are tried again: the cause may have passed.
  void forget_failures();
  void clear();

 private:
  struct Entry {
    CacheKey key;
    ProgramPtr program;
    int64_t bytes;
    bool on_probation;
  };
  using Entries = std::list<Entry>;

  ProgramPtr touch(const Tape& tape);
  void add(const Tape& tape, ProgramPtr program);
  Entries& list_of(const Entry& entry) { return entry.on_probation ? on_probation_ : kept_; }
  void remove(Entries::iterator entry);

  std::mutex mutex_;
  // The most recently used is first. Small programs are on probation until their second use, so
  // that a stream of one-off shapes takes little memory.
  Entries kept_, on_probation_;
  // Hashes of the keys that were dropped while on probation. If one returns, it is kept.
  std::unordered_set<size_t> dropped_;
  std::unordered_map<KeyView, Entries::iterator, KeyHash, KeyEqual> by_key_;
  int64_t bytes_ = 0;
  ProgramId last_id_;
};

}  // namespace systole::compile

#pragma once

#include "execute/failure_log.h"
#include "trace/tape.h"

namespace systole::graph {

// The checks of one launch, and the verdicts that wait for them.
class Checks {
 public:
  // Gives each of the tape's outputs a verdict on just the checks that it depends on. Returns null
  // where there is nothing to wait for.
  static std::unique_ptr<Checks> trace(const Tape& tape);

  // Starts to fetch the checks' results.
  void fetch(pjrt::Buffer status);
  // Empty if the launch only inherits verdicts.
  const pjrt::Event& fetched() const { return fetched_; }
  // Settles the verdicts, after those of earlier launches. The checks that failed go to the log.
  void settle(FailureLog& log);
  // Once they are settled: whether a value has a failure, of its own or inherited.
  bool spoiled_any() const { return spoiled_any_; }

 private:
  struct Pending {
    VerdictPtr verdict;
    const Op* op;
    ThreadId thread;
    std::shared_ptr<const hlo::Check> check;
  };

  VerdictPtr merge(const VerdictPtr& a, const VerdictPtr& b);
  VerdictPtr add_verdict(VerdictPtr a, VerdictPtr b, Window window = {});

  std::vector<VerdictPtr> verdicts_;  // Parents come first.
  std::vector<Pending> pending_;
  std::vector<int64_t> results_;
  pjrt::Buffer status_;
  pjrt::Event fetched_;
  bool spoiled_any_ = false;
};

}  // namespace systole::graph

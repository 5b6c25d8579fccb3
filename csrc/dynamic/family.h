#pragma once

#include "padding/variation.h"
#include "trace/division.h"

namespace systole::dynamic {

using namespace trace;

// Equal for tapes that differ only in sizes and numbers.
uint64_t structure_of(const Tape& tape);

// The tapes of one structure, and which of their numbers have been seen to change.
//
// A step on tokens of shape [8, 37] starts a family, and runs at its exact sizes. The next has
// [8, 41]. Its nodes are compared with the first tape's, number by number: 37 became 41, and
// 296 became 328, while 8 stayed. So those two sizes vary, and are padded to 48 and 8 x 48.
class Family {
 public:
  explicit Family(Memos& memos) : memos_(&memos) {}

  // Returns whether sizes vary in the family, and the tape's are not those of its first.
  bool observe(const Tape& tape, Cut cut);
  // Takes these sizes to vary, until a second tape shows which really do.
  void assume(const Tape& tape, const std::set<int64_t>& sizes);

  bool varies() const { return varies_; }
  // Null for a node in which nothing changes.
  const padding::Variation* variation(size_t node) const { return members_[node].now.get(); }
  // The first tape's, which all the others use too.
  const std::shared_ptr<const Division>& division() const { return division_; }

  // What the choice of bounds remembers. It is forgotten with the rest.
  struct History {
    // The least bound, and for how many groups of sizes that was worked out.
    int64_t least = 0;
    size_t least_for_groups = 0;
    // How many tapes in a row had padded inputs, and had to copy large ones to another layout.
    int padded_runs = 0, copying_runs = 0;
    // By the largest bound, the sets of bounds that came with it.
    std::map<int64_t, std::set<Dims>> combinations;
    // If sizes vary independently: the highest bound so far of each dimension of each result.
    Dims highest;
  } history;

 private:
  struct Member {
    std::shared_ptr<const hlo::Skeleton> first;
    padding::VariationPtr now;
  };
  struct Input {
    TensorId tensor;
    hlo::TypePtr type;
    // Whether it looks like a weight: used twice running, or updated after an earlier use.
    bool lasting = false;
  };

  void start(const Tape& tape, Cut cut);
  bool is_another_model(const Tape& tape);
  Dims changed_scalars(const Tape& tape, const Node& node) const;

  Memos* memos_;
  std::vector<Member> members_;
  std::vector<Input> inputs_;
  std::vector<int32_t> words_;
  // Where each node's start in `words_`.
  std::vector<uint32_t> first_words_;
  std::shared_ptr<const Division> division_;
  uint64_t first_ = 0, last_ = 0;
  int64_t repeats_ = 0;
  bool varies_ = false, assumed_ = false;
};

}  // namespace systole::dynamic

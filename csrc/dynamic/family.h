#pragma once

#include "dynamic/bound_history.h"
#include "trace/division.h"

namespace systole::dynamic {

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

  // Returns whether numbers vary in the family, and no exact program serves the tape's.
  bool observe(const Tape& tape, Cut cut);
  // Takes these sizes and those that go with them to vary, until later tapes show which really do.
  void assume(const Tape& tape, const Clues& clues);

  // How many tapes it has seen since it started.
  int64_t runs() const { return runs_; }
  bool varies() const { return varies_; }
  // Whether the latest tape's numbers differ from those of the one before.
  bool has_changed() const { return varies_ && repeats_ == 0; }
  // Whether some of what it takes to vary may be only a guess.
  bool has_guesses() const { return !open_clues_.empty(); }
  // Whether its first tape was padded on a guess.
  bool started_padded() const { return started_padded_; }
  // Whether it has started again, because the sizes settled or another model came.
  bool has_restarted() const { return has_restarted_; }
  // Whether an input looks like a weight: used twice running, or updated after an earlier use.
  bool is_lasting(size_t input) const { return inputs_[input].lasting; }
  // Of an input of the first tape. Null before there is one.
  const Type* first_type(size_t input) const {
    return input < first_types_.size() ? first_types_[input].get() : nullptr;
  }
  const VaryingSizes& sizes() const { return sizes_; }
  // The first tape's, which all the others use too.
  const std::shared_ptr<const Division>& division() const { return division_; }

  // It is forgotten with the rest.
  BoundHistory history;

 private:
  struct Input {
    TensorId tensor;
    hlo::TypePtr type;
    bool lasting = false;
  };

  void start(const Tape& tape, Cut cut);
  bool is_another_model(const Tape& tape);
  Dims changed_scalars(const Tape& tape, const Node& node) const;
  bool keeps_guesses(const Tape& tape);
  void compare(const Tape& tape);

  Memos* memos_;
  // Of the first tape: its nodes' skeletons, its inputs' types and its words.
  std::vector<std::shared_ptr<const hlo::Skeleton>> skeletons_;
  std::vector<hlo::TypePtr> first_types_;
  std::vector<int32_t> words_;
  // Where each node's start in `words_`.
  std::vector<uint32_t> first_words_;
  std::vector<Input> inputs_;
  VaryingSizes sizes_;
  // The clues that were assumed and have not come true yet, and a hash of all that were.
  Clues open_clues_;
  uint64_t assumed_ = 0;
  std::shared_ptr<const Division> division_;
  uint64_t first_ = 0, last_ = 0;
  int64_t repeats_ = 0;
  int64_t runs_ = 1, runs_at_first_ = 1;
  bool varies_ = false, started_padded_ = false, has_restarted_ = false;
};

}  // namespace systole::dynamic

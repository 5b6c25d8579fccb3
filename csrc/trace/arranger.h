#pragma once

#include <deque>
#include <unordered_map>

#include "trace/tape.h"

namespace systole::trace {

// Compiling a tape whole is a bet that it will come again. This keeps track of a device's bets, and
// finds other programs for the tapes whose ops keep coming in new arrangements:
//
// - A tape that starts or ends as a recent one did is cut where they differ, so that a branch in
//   the user's code leaves the model behind it alone.
// - Once a tape's ops are in several programs that did not come again, it runs in pieces, at first
//   one call of an op each, as in Strict. Pieces that keep following each other are joined when the
//   launches that this would have saved have cost as much as its compile.
//
// It goes by counts alone, so no program depends on timing.
class Arranger {
 public:
  // Call before the first tape of each cut.
  void start_cut() { ++cut_; }
  // The parts in which to run an open tape, which are in its own order. Empty if it stays whole.
  std::vector<Tape::Part> parts_of(const Tape& tape);
  // Whether the last tape was found to be irregular, or any part of it.
  bool was_irregular() const { return was_irregular_; }
  void forget() { *this = {}; }

 private:
  class Calls;
  enum class Way : uint8_t { whole, around_difference, in_pieces };
  // Some calls in a row, with the values that they pass to each other and those that they keep.
  struct Stretch {
    Way way = Way::in_pieces;
    // Whether it only waits to be seen again, to be compiled whole.
    bool is_on_trial = false;
    // Of its calls, how many come before the difference, and how many after it.
    int32_t before = 0, after = 0;
    int64_t runs = 0, last_run = 0, interval = 0;
    // What one program would have saved so far, counted in launches.
    int64_t saving = 0;
  };
  struct Bet {
    uint64_t stretch;
    int64_t structure, cut;
    // What each call computes, in order, and sorted without repetitions.
    Dims calls, distinct;
    bool is_won = false;
  };

  void arrange(Calls& calls, int64_t begin, int64_t end, Dims& ends);
  Stretch choose_way(const Calls& calls, int64_t begin, int64_t end, uint64_t hash);
  bool has_lost_bets_on(std::span<const int64_t> symbols) const;
  void note_run(Stretch& stretch, uint64_t hash, int64_t length);
  void run_in_pieces(Calls& calls, int64_t begin, int64_t end, Stretch& stretch, Dims& ends);

  // By hash.
  std::unordered_map<uint64_t, Stretch> stretches_;
  // The latest, oldest first.
  std::deque<Bet> bets_;
  int64_t cut_ = 0, tapes_ = 0;
  bool was_irregular_ = false;
};

}  // namespace systole::trace

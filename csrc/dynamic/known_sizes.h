#pragma once

#include <deque>
#include <map>
#include <set>

#include "dynamic/place.h"
#include "dynamic/thresholds.h"

namespace systole::dynamic {

// What a device's tapes have shown of their sizes, whatever their structure. With it, new code need
// not first run at exact sizes to find out what varies, and weights are not taken for batches.
class KnownSizes {
 public:
  // Notes the sizes of the tape's new uploads, and returns those that are known to vary. Call it
  // once for each tape, before a family sees it.
  Clues observe(const Tape& tape, const std::vector<Place>& input_places);
  // Likewise for the sizes that no input has: those of slices, and of arrays made from nothing.
  // Call it only for the first tape of a family, since later ones show what varies by themselves.
  void observe_made_sizes(const Tape& tape, Clues& clues);
  void note_change() { last_change_ = tapes_; }
  // Whether some family's sizes have changed of late.
  bool is_unsettled() const;
  // Notes a family that starts from a guess, and returns whether many have of late.
  bool note_guessed_start();

  void note_weight(const Type& type);
  // Whether it is as large as a weight, and no new upload.
  bool may_be_weight(const Array& array) const;

 private:
  // The sizes that one dimension of one kind of array has had.
  struct Dimension {
    void observe(std::set<int64_t> sizes, int64_t tape);
    bool varies() const { return tapes_with_new_sizes >= least_new_sizes; }

    int64_t least_new_sizes = kLeastNewSizes;
    // On any tape, on each, and on the last.
    std::set<int64_t> ever, always, last;
    int64_t peak = 0;
    int64_t tapes_with_new_sizes = 0, repeats = 0, last_tape = 0;
  };

  // By the dtype, the rank, the ops that first take it and its place there.
  std::map<Dims, std::vector<Dimension>> uploads_;
  // By the structure of the node that makes it, and its place there.
  std::map<Dims, Dimension> made_;
  std::set<Dims> weights_;
  int64_t tapes_ = 0;
  // The tapes of the latest such starts.
  std::deque<int64_t> guessed_starts_;
  std::optional<int64_t> last_change_;
};

}  // namespace systole::dynamic

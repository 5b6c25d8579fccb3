#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "trace/ids.h"

namespace systole::trace {

// The ways in which a tape departs from all recent ones. The first bit is for another op, and the
// second for anything that an op computes, such as its sizes.
using Departures = uint8_t;

// Notices the op at which a tape departs, while the user's line can still be asked for. By the time
// that the tape needs a program, the user's code is somewhere else.
class DepartureFinder {
 public:
  // Returns the ways in which the tape departs at this node, and has not before.
  Departures observe(uint64_t op_hash, uint64_t digest) {
    ++length_;
    latest_ = (is_new(beginnings_[0], op_hash) ? 1 : 0) | (is_new(beginnings_[1], digest) ? 2 : 0);
    const Departures fresh = latest_ & ~so_far_;
    so_far_ |= latest_;
    return fresh;
  }

  // Of the latest node.
  History history() const { return beginnings_[way_of_history()]; }
  bool history_is_new() const { return (latest_ >> way_of_history() & 1) != 0; }

  // Returns those of the tape that has ended.
  Departures cut() {
    beginnings_ = {1, 2};
    length_ = 0;
    return std::exchange(so_far_, 0);
  }

 private:
  static constexpr int kPlaceBits = 16;

  // A long run of the same ops comes from the same lines at any size. A short one may be chance.
  int way_of_history() const { return length_ <= 8 ? 1 : 0; }

  bool is_new(uint64_t& beginning, uint64_t hash) {
    beginning = (beginning ^ beginning >> 32 ^ hash) * 0x9e3779b97f4a7c15;
    // Of two beginnings with one place, the older moves to the second half of it.
    uint32_t& place = seen_[beginning >> (64 - kPlaceBits)];
    const auto tag = static_cast<uint16_t>(beginning >> 24);
    if (static_cast<uint16_t>(place) == tag || place >> 16 == tag) return false;
    place = place << 16 | tag;
    return true;
  }

  // Hashes of the tape so far.
  std::array<uint64_t, 2> beginnings_{1, 2};
  std::vector<uint32_t> seen_ = std::vector<uint32_t>(1 << kPlaceBits);
  int64_t length_ = 0;
  Departures latest_ = 0, so_far_ = 0;
};

}  // namespace systole::trace

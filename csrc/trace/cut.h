#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace systole::trace {

// Why a tape was cut.
enum class Cut : uint8_t {
  op,
  read,
  synchronize,
  forward,
  backward,
  optimizer,
  full,
  settings,
  event,
  list,
  program,
  collective
};
inline constexpr size_t kCutKinds = static_cast<size_t>(Cut::collective) + 1;

// Whether the tape becomes one program just as it is, with no padding.
constexpr bool keeps_whole(Cut cut) { return cut == Cut::op || cut == Cut::program; }

inline const char* describe(Cut cut) {
  constexpr std::array<const char*, kCutKinds> descriptions{"an op in Strict or Debug mode",
                                                            "a read by the host",
                                                            "synchronize()",
                                                            "the start of backward",
                                                            "the end of backward",
                                                            "the end of optimizer.step()",
                                                            "the bound on pending work",
                                                            "a change of settings",
                                                            "an event or stream query",
                                                            "a list whose length varies",
                                                            "the end of a serving program",
                                                            "a collective"};
  return descriptions[static_cast<size_t>(cut)];
}

// Decides when a tape that nothing reads has grown enough.
//
// A cut by count alone would drift against the user's loop and make new programs for ever. So
// while the tape is between half full and full, this learns the lowest hash of the last few op
// names, and once it is full, it cuts when that hash comes round again. Any loop then settles on
// the same place in its body.
class CutPolicy {
 public:
  // Returns whether to cut after this node, which stands for `weight` ops.
  bool observe(uint64_t op_hash, int64_t weight) {
    recent_ = (recent_ << 8) + op_hash;
    const uint64_t hash = recent_ * 0x9e3779b97f4a7c15;
    const int64_t fill = std::max(nodes_ += weight, held_bytes_ / (kFullBytes / kFullNodes));
    if (fill >= kFullNodes) return hash <= lowest_ || fill >= 2 * kFullNodes;
    if (fill >= kFullNodes / 2) lowest_ = std::min(lowest_, hash);
    return false;
  }

  // Bytes that a cut would free.
  void set_held_bytes(int64_t bytes) { held_bytes_ = bytes; }

  static constexpr int64_t kFullNodes = 4096;
  static constexpr int64_t kFullBytes = 32 << 20;

 private:
  int64_t nodes_ = 0;
  int64_t held_bytes_ = 0;
  uint64_t recent_ = 0;
  uint64_t lowest_ = UINT64_MAX;
};

}  // namespace systole::trace

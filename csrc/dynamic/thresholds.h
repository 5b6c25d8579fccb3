#pragma once

#include <cstdint>

// The numbers that weigh fewer programs against less padding. They were tuned on the CPU plugin.
// None of them can change a result.
namespace systole::dynamic {

// After so many tapes in a row of the same sizes, a family takes those to have settled.
inline constexpr int64_t kSettledRuns = 512;
// A tape with fewer inputs that outlive a step is not taken for a model.
inline constexpr int64_t kLeastWeights = 4;
// What happens once may be chance. After so many tapes in a row, a family adapts to it.
inline constexpr int kRunsToAdapt = 2;

// How many times its own work a padded tape should take at most, and may take at most.
inline constexpr double kUsualWaste = 4, kMostWaste = 16;
// Moving this many bytes takes about as long as a few launches, so padding that much is free.
inline constexpr double kFreeBytes = 8 << 20;
// Fewer bytes than this may pass through the host at every step to change their padding.
inline constexpr int64_t kLargeCopyBytes = 256 << 10;

// With so many sizes that vary, and more sets of bounds than this under one largest bound, the
// sizes are taken to vary independently.
inline constexpr size_t kLeastIndependentSizes = 3, kMostCombinations = 4;
// A TPU pads a matrix's last dimension to 128 anyway, so sizes in this range take the next bound.
inline constexpr int64_t kLeastShortRow = 17, kMostShortRow = 32, kShortRowBound = 48;

// A device remembers families within this budget, by this estimate of their size.
inline constexpr int64_t kFamilyBudgetBytes = 64 << 20;
inline constexpr int64_t kLeastFamilyBytes = 124 << 10, kFamilyBytesPerNode = 64;

}  // namespace systole::dynamic

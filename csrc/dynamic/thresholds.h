#pragma once

#include <cstddef>
#include <cstdint>

// The numbers that weigh fewer programs against less padding. They were tuned on the CPU plugin.
// None of them can change a result.
namespace systole::dynamic {

// After so many tapes in a row of the same sizes, a family takes those to have settled.
inline constexpr int64_t kSettledRuns = 512;
// A family's first sizes have an exact program, which is used while they come this often. Its
// results may need a program of their own to be padded, which rarer sizes would not repay.
inline constexpr int64_t kMostRunsPerExactRun = 8;
// A tape with fewer inputs that outlive a step is not taken for a model.
inline constexpr int64_t kLeastWeights = 4;
// What happens once may be chance. After so many tapes in a row, a family adapts to it.
inline constexpr int kRunsToAdapt = 2;

// A size that was guessed to vary is taken to be fixed once it has stayed for so many runs.
inline constexpr int64_t kRunsToConfirm = 8;
// New code is expected to vary as other code has in so many of the last tapes.
inline constexpr int64_t kRecentTapes = 64;
// Code is irregular if so many of those tapes were new code with sizes that vary.
inline constexpr int64_t kLeastIrregularStarts = 6;
// An upload's dimension varies once so many tapes have each brought a new size in it.
inline constexpr int64_t kLeastNewSizes = 3;
// A slice's needs more, since regular code has a few different tapes, each with slices of its own.
inline constexpr int64_t kLeastNewMadeSizes = 4;
// Smaller sizes are too often equal by chance for a guess to go by their values.
inline constexpr int64_t kLeastTellingSize = 16;

// How many times its own work a padded tape should take at most, and may take at most.
inline constexpr double kUsualWaste = 4, kMostWaste = 16;
// Moving this many bytes takes about as long as a few launches, so padding that much is free.
inline constexpr double kFreeBytes = 8 << 20;
// Fewer bytes than this may be copied at every step to change their padding.
inline constexpr int64_t kLargeCopyBytes = 256 << 10;
// A byte of such a copy weighs as much as so many of padded work, most of which XLA fuses away.
inline constexpr double kWorkPerCopiedByte = 32;

// What arithmetic and compiling cost, in bytes of work.
inline constexpr double kFlopsPerByte = 8;
inline constexpr double kWorkPerCompile = 512 << 20, kWorkPerInstructionCompiled = 8 << 20;

// Where padding is cheap, bounds start here and go up in steps of it.
inline constexpr int64_t kCoarseBound = 128;
// Sizes that move together share a bound if they are this close.
inline constexpr int64_t kNearSizes = 4;
// A new program makes room for the highest value that each size has had, unless it would then be
// this many times as large as any other.
inline constexpr double kMostGrowth = 2;
// With so many sizes that vary, and so many programs already, it leaves room above those values
// too.
inline constexpr size_t kLeastSizesForHeadroom = 3, kLeastProgramsForHeadroom = 2;
// A TPU pads a matrix's last dimension to 128 anyway, so sizes in this range take the next bound.
inline constexpr int64_t kLeastShortRow = 17, kMostShortRow = 32, kShortRowBound = 48;

// A place in a step joins lists of varying length if the last so many there had so many lengths. A
// length that is this often among them keeps a program of its own.
inline constexpr size_t kRecentLists = 32, kLeastListLengths = 3;
inline constexpr int64_t kFrequentListLength = 8;

// A device remembers families within this budget, by this estimate of their size.
inline constexpr int64_t kFamilyBudgetBytes = 64 << 20;
inline constexpr int64_t kLeastFamilyBytes = 124 << 10, kFamilyBytesPerNode = 64;
// A family remembers so many programs. Each other table forgets all when it has so many entries.
inline constexpr size_t kMostPrograms = 64, kMostEntries = 1024;

}  // namespace systole::dynamic

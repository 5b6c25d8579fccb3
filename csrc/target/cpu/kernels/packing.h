#pragma once

#include "target/cpu/kernels/vectors.h"

// Copies blocks into the order in which they are multiplied. See Routines.
namespace systole::target::cpu {
namespace {

// So many words are a line of the cache.
constexpr int64_t kLineWords = 16;

template <class Format>
int64_t words_in(const Block& block) {
  return (block.depth + Format::kDepth - 1) / Format::kDepth;
}

template <class Format>
[[gnu::always_inline]] inline Word word_at(const Block& block, int64_t line, int64_t k) {
  return words_across<Format, 1>(block, line, k)[0];
}

// Four words of each of four lines become four lines' words of each of four steps.
template <class Format>
[[gnu::always_inline]] inline void transpose_four(const Block& block, int64_t line, int64_t k,
                                                  Word* out, int64_t pitch) {
  const auto of = [&](int i) {
    return words_along<Format, 4>(start_of<Format>(block, line + i), k);
  };
  store_transposed(of(0), of(1), of(2), of(3), out, pitch);
}

template <class Format, int kLanes, int kWidth>
class ColumnPacker {
 public:
  static void pack(const Block& columns, Word* panels) {
    const ColumnPacker packer(columns, panels);
    const bool lie_along_depth = columns.depth >= 8 && are_adjacent(columns.steps, columns.depth);
    packer.pack_rest(lie_along_depth ? packer.transpose() : packer.copy());
  }

 private:
  ColumnPacker(const Block& block, Word* panels)
      : block_(block),
        panels_(panels),
        words_(words_in<Format>(block)),
        padded_((block.count + kLanes - 1) / kLanes * kLanes) {}

  // The last panel has only the vectors that it needs.
  int64_t pitch(int64_t column) const { return lesser(kWidth, padded_ - column / kWidth * kWidth); }
  Word* place(int64_t column) const {
    return panels_ + column / kWidth * kWidth * words_ + column % kWidth;
  }

  void gather(int64_t column, int64_t from, int64_t to) const {
    Word* const out = place(column);
    const int64_t step = pitch(column);
    for (int64_t k = from; k < to; ++k) out[k * step] = word_at<Format>(block_, column, k);
  }

  // These two return how many columns they packed.
  int64_t transpose() const {
    const Block block = block_;
    const int64_t count = block.count / 4 * 4, whole = block.depth / Format::kDepth / 4 * 4;
    for (int64_t first = 0; first < count; first += kLineWords) {
      for (int64_t from = 0; from < whole; from += kLineWords) {
        for (int64_t j = first; j < lesser(first + kLineWords, count); j += 4) {
          for (int64_t next = j + kLineWords; next < lesser(j + kLineWords + 4, count); ++next)
            __builtin_prefetch(start_of<Format>(block, next) + from * Format::kDepth, 0, 2);
          Word* const out = place(j);
          const int64_t step = pitch(j);
          for (int64_t k = from; k < lesser(from + kLineWords, whole); k += 4)
            transpose_four<Format>(block, j, k, out + k * step, step);
        }
      }
    }
    for (int64_t j = 0; j < count; ++j) gather(j, whole, words_);
    return count;
  }

  int64_t copy() const {
    constexpr int64_t kSteps = 8;
    const Block block = block_;
    const auto* data = static_cast<const Format::Element*>(block.data);
    const int64_t count = block.count / kLanes * kLanes;
    const bool all_adjacent = are_adjacent(block.lines, count);
    for (int64_t from = 0; from < words_; from += kSteps) {
      const int64_t to = lesser(from + kSteps, words_);
      for (int64_t j = 0; j < count; j += kLanes) {
        Word* const out = place(j);
        const int64_t step = pitch(j);
        if (!all_adjacent && !are_adjacent(block.lines + j, kLanes)) {
          for (int64_t k = from; k < to; ++k) {
            for (int i = 0; i < kLanes; ++i) out[k * step + i] = word_at<Format>(block, j + i, k);
          }
          continue;
        }
        for (int64_t k = from; k < to; ++k) {
          for (int i = 0; i < Format::kDepth; ++i) {
            const int64_t later = lesser((k + kSteps) * Format::kDepth + i, block.depth - 1);
            __builtin_prefetch(data + block.lines[j] + block.steps[later], 0, 2);
          }
          store(out + k * step, words_across<Format, kLanes>(block, j, k));
        }
      }
    }
    return count;
  }

  void pack_rest(int64_t first) const {
    for (int64_t j = first; j < block_.count; ++j) gather(j, 0, words_);
    // Their products are dropped, but whatever lay here might be slow to multiply.
    for (int64_t j = block_.count; j < padded_; ++j) {
      for (int64_t k = 0; k < words_; ++k) place(j)[k * pitch(j)] = 0;
    }
  }

  const Block& block_;
  Word* panels_;
  int64_t words_, padded_;
};

template <class Format, int kLanes>
void copy_rows(const Block& given, Word* words, int64_t pitch) {
  const Block rows = given;
  const int64_t whole =
      are_adjacent(rows.steps, rows.depth) ? rows.depth / Format::kDepth / kLanes * kLanes : 0;
  for (int64_t i = 0; i < rows.count; ++i, words += pitch) {
    for (int64_t k = 0; k < whole; k += kLanes)
      store(words + k, words_along<Format, kLanes>(start_of<Format>(rows, i), k));
    for (int64_t k = whole; k < words_in<Format>(rows); ++k) words[k] = word_at<Format>(rows, i, k);
  }
}

template <class Format>
void interleave_rows(const Block& given, Word* words) {
  constexpr int64_t kSteps = 16;
  const Block rows = given;
  const auto* data = static_cast<const Format::Element*>(rows.data);
  const int64_t depth = words_in<Format>(rows);
  for (int64_t from = 0; from < depth; from += kSteps) {
    const int64_t to = lesser(from + kSteps, depth);
    for (int64_t first = 0; first < rows.count; first += kTileRows) {
      Word* const out = words + first * depth;
      const int64_t count = lesser(kTileRows, rows.count - first);
      if (count < kTileRows || !are_adjacent(rows.lines + first, count)) {
        for (int64_t k = from; k < to; ++k) {
          for (int64_t i = 0; i < count; ++i)
            out[k * kTileRows + i] = word_at<Format>(rows, first + i, k);
        }
        continue;
      }
      for (int64_t k = from; k < to; ++k) {
        const int64_t later = lesser((k + kSteps) * Format::kDepth, rows.depth - 1);
        __builtin_prefetch(data + rows.lines[first] + rows.steps[later], 0, 2);
        // Two copies of four words, which overlap.
        store(out + k * kTileRows, words_across<Format, 4>(rows, first, k));
        store(out + k * kTileRows + 2, words_across<Format, 4>(rows, first + 2, k));
      }
    }
  }
}

}  // namespace
}  // namespace systole::target::cpu

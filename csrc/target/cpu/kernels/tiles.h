#pragma once

#include <cstdint>

// The innermost loops of products, which are compiled once for each instruction set.
namespace systole::target::cpu {

// A tile of results stays in registers. It has up to this many rows, and a panel's columns.
inline constexpr int64_t kTileRows = 6;

// Part of a matrix, whose element (i, k) is `data[lines[i] + steps[k]]`. A product sums over k.
struct Block {
  const void* data;
  const int64_t* lines;
  int64_t count;
  const int64_t* steps;
  int64_t depth;
};

// Result (i, j) is `data[rows[i] + j]`.
struct Sums {
  void* data;
  const int64_t* rows;
  // Whether to add to what is there.
  bool accumulates;
};

// A word is the 32 bits that one lane multiplies: a float, or two narrower numbers along the depth.
using Word = uint32_t;

// For operands of one dtype, and one kind of word.
struct Routines {
  int64_t depth_per_word;
  // Into panels, each with all the words of one step side by side.
  void (*pack_columns)(const Block& columns, Word* panels);
  // Word k of row i goes to `i * pitch + k`.
  void (*copy_rows)(const Block& rows, Word* words, int64_t pitch);
  // Likewise, to `(i / kTileRows * words in a row + k) * kTileRows + i % kTileRows`.
  void (*interleave_rows)(const Block& rows, Word* words);
  // `rows` holds words.
  void (*multiply)(const Block& rows, const Word* panels, int64_t columns, const Sums& sums);
  // For a few rows of words, whose columns are read where they lie. Both have adjacent steps.
  // Integers do not have it.
  void (*multiply_few)(const Block& rows, const Block& columns, const Sums& sums);
};

struct Tiles {
  int64_t panel_width;
  // The first four multiply floats. The pairs have no routines where floats are as fast.
  Routines float32, bfloat16, int8, float8, bfloat16_pairs, int8_pairs;
  // Many products of a matrix and a vector at once, of floats. All three have `lanes` adjacent
  // elements at each place, one for each product.
  void (*multiply_lanes)(const Block& rows, const Block& vector, int64_t lanes, const Sums& sums);
};

// Each is defined in the file of its name, and may be called only on a processor that has it.
Tiles portable_tiles();
Tiles avx2_tiles();
Tiles avx512_tiles();
Routines avx512_bfloat16_pairs();
Routines avx512_int8_pairs();

// The fastest that this processor has.
const Tiles& host_tiles();

}  // namespace systole::target::cpu

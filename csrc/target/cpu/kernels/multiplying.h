#pragma once

#include "target/cpu/kernels/packing.h"

// The loops that multiply, for any width of vector. See Tiles.
namespace systole::target::cpu {
namespace {

// Registers can hold only the arrays that are indexed by constants.
#define SYSTOLE_UNROLLED _Pragma("GCC unroll 8")

template <int kCount>
struct FloatArithmetic {
  static constexpr int kLanes = kCount;
  using Number = float;
  using Words = Vector<Word, kLanes>;
  using Numbers = Vector<float, kLanes>;

  [[gnu::always_inline]] static Numbers multiply_add(Words a, Words b, Numbers sum) {
    return __builtin_bit_cast(Numbers, a) * __builtin_bit_cast(Numbers, b) + sum;
  }
};

// Each instruction set adds its own `multiply_add`.
template <int kCount>
struct IntegerLanes {
  static constexpr int kLanes = kCount;
  // Unsigned, so that a sum may wrap around.
  using Number = Word;
  using Words = Vector<Word, kLanes>;
  using Numbers = Words;
};

template <class Number, class Numbers>
[[gnu::always_inline]] inline void put(Number* out, const Numbers& numbers, bool accumulates) {
  store(out, accumulates ? numbers + load<Numbers>(out) : numbers);
}

template <class Arithmetic, int kRows, int kVectors>
[[gnu::noinline]] void multiply_tile(const Block& rows, int64_t first, const Word* panel,
                                     int64_t column, int64_t count, const Sums& sums) {
  constexpr int kLanes = Arithmetic::kLanes;
  using Words = Arithmetic::Words;
  using Number = Arithmetic::Number;
  const Word* lines[kRows];
  typename Arithmetic::Numbers totals[kRows][kVectors] = {};
  const auto result = [&](int i) {
    return static_cast<Number*>(sums.data) + sums.rows[first + i] + column;
  };
  SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
    lines[i] = static_cast<const Word*>(rows.data) + rows.lines[first + i];
    for (int j = 0; j < kVectors * kLanes; j += kLineWords) __builtin_prefetch(result(i) + j, 1);
  }
  const auto advance = [&](int64_t step) __attribute__((always_inline)) {
    Words right[kVectors];
    SYSTOLE_UNROLLED for (int j = 0; j < kVectors; ++j) right[j] = load<Words>(panel + j * kLanes);
    panel += kVectors * kLanes;
    SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
      const Words left = Words{} + load<Word>(lines[i] + step);
      SYSTOLE_UNROLLED for (int j = 0; j < kVectors; ++j) {
        totals[i][j] = Arithmetic::multiply_add(left, right[j], totals[i][j]);
      }
    }
  };
  // Each panel fetches one of the next tile's rows.
  const int64_t upcoming = first + kRows + column / (kVectors * kLanes) % kTileRows;
  const Word* const next =
      static_cast<const Word*>(rows.data) + rows.lines[lesser(upcoming, rows.count - 1)];
  const int64_t* step = rows.steps;
  for (const int64_t* const end = step + rows.depth / 4 * 4; step != end; step += 4) {
    __builtin_prefetch(next + step[0]);
    SYSTOLE_UNROLLED for (int i = 0; i < 4; ++i) advance(step[i]);
  }
  for (; step != rows.steps + rows.depth; ++step) advance(*step);
  if (count == kVectors * kLanes) {
    SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
      Number* const out = result(i);
      SYSTOLE_UNROLLED for (int j = 0; j < kVectors; ++j) {
        put(out + j * kLanes, totals[i][j], sums.accumulates);
      }
    }
    return;
  }
  Number spilled[kRows][kVectors * kLanes];
  SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
    SYSTOLE_UNROLLED for (int j = 0; j < kVectors; ++j)
        store(&spilled[i][j * kLanes], totals[i][j]);
  }
  for (int i = 0; i < kRows; ++i) {
    for (int64_t j = 0; j < count; ++j) put(result(i) + j, spilled[i][j], sums.accumulates);
  }
}

// A tile's rows stay in the first level of cache while the panels pass by from the second.
template <class Arithmetic, int kVectors>
void multiply(const Block& rows, const Word* panels, int64_t columns, const Sums& sums) {
  constexpr int kLanes = Arithmetic::kLanes, kWidth = kVectors * kLanes;
  for (int64_t i = 0; i < rows.count; i += kTileRows) {
    for (int64_t j = 0; j < columns; j += kWidth) {
      const int64_t count = lesser(kWidth, columns - j);
      with_constant<kTileRows>(rows.count - i, [&]<int kRows>(Constant<kRows>) {
        with_constant<kVectors>((count + kLanes - 1) / kLanes, [&]<int kUsed>(Constant<kUsed>) {
          multiply_tile<Arithmetic, kRows, kUsed>(rows, i, panels + j * rows.depth, j, count, sums);
        });
      });
    }
  }
}

template <int kLanes>
[[gnu::always_inline]] inline Vector<float, 4> sum_of_fours(const Vector<float, kLanes>& x) {
  if constexpr (kLanes == 4) {
    return x;
  } else {
    using Half = Vector<float, kLanes / 2>;
    const auto* halves = reinterpret_cast<const char*>(&x);
    return sum_of_fours<kLanes / 2>(load<Half>(halves) + load<Half>(halves + sizeof(Half)));
  }
}

// That of each of three or four vectors.
template <int kLanes, int kCount>
[[gnu::always_inline]] inline Vector<float, 4> sums_of_lanes(
    const Vector<float, kLanes> (&x)[kCount]) {
  const auto halved = [](const auto& a, const auto& b) __attribute__((always_inline)) {
    return zipped<0>(a, b) + zipped<1>(a, b);
  };
  return sum_of_fours<kLanes>(halved(halved(x[0], x[2]), halved(x[1], x[kCount - 1])));
}

template <class Format>
[[gnu::always_inline]] inline float multiply_add_word(Word a, Word b, float sum) {
  const auto number = [](Word word) { return __builtin_bit_cast(float, word); };
  if constexpr (Format::kDepth == 1) return number(a) * number(b) + sum;
  return number(a << 16) * number(b << 16) +
         (number(a & 0xFFFF0000) * number(b & 0xFFFF0000) + sum);
}

constexpr int kFewRows = 4;
// Only AVX-512 has the registers for four.
template <int kLanes>
constexpr int kFewColumns = kLanes == 16 ? 4 : 3;

// The lanes run along the depth here. Past the last column, it is multiplied again and dropped.
template <class Format, class Arithmetic, int kRows>
[[gnu::noinline]] void multiply_along(const Block& rows, int64_t first, const Block& columns,
                                      int64_t column, const Sums& sums) {
  constexpr int kLanes = Arithmetic::kLanes, kColumns = kFewColumns<kLanes>;
  using Words = Arithmetic::Words;
  const auto column_at = [&](int64_t j) {
    return start_of<Format>(columns, lesser(column + j, columns.count - 1));
  };
  const Word* left[kRows];
  const typename Format::Element* right[kColumns];
  typename Arithmetic::Numbers totals[kRows][kColumns] = {};
  SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) left[i] = start_of<Float32>(rows, first + i);
  SYSTOLE_UNROLLED for (int j = 0; j < kColumns; ++j) right[j] = column_at(j);
  const int64_t whole = columns.depth / (Format::kDepth * kLanes) * kLanes;
  const int64_t ahead = column_at(kColumns) - right[0];
  for (int64_t k = 0; k < whole; k += kLanes) {
    Words words[kColumns];
    SYSTOLE_UNROLLED for (int j = 0; j < kColumns; ++j) {
      words[j] = words_along<Format, kLanes>(right[j], k);
      __builtin_prefetch(right[j] + k * Format::kDepth + ahead, 0, 2);
    }
    SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
      const auto row = load<Words>(left[i] + k);
      SYSTOLE_UNROLLED for (int j = 0; j < kColumns; ++j) {
        totals[i][j] = Arithmetic::multiply_add(row, words[j], totals[i][j]);
      }
    }
  }
  Vector<float, 4> results[kRows];
  SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) results[i] = sums_of_lanes<kLanes>(totals[i]);
  const int64_t count = lesser(kColumns, columns.count - column);
  for (int64_t k = whole; k < rows.depth; ++k) {
    for (int64_t j = 0; j < count; ++j) {
      const Word word = word_at<Format>(columns, column + j, k);
      for (int i = 0; i < kRows; ++i)
        results[i][j] = multiply_add_word<Format>(left[i][k], word, results[i][j]);
    }
  }
  SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
    float* const out = static_cast<float*>(sums.data) + sums.rows[first + i] + column;
    if (count == 4) {
      put(out, results[i], sums.accumulates);
      continue;
    }
    for (int64_t j = 0; j < count; ++j) put(out + j, float{results[i][j]}, sums.accumulates);
  }
}

template <class Format, class Arithmetic>
void multiply_few(const Block& rows, const Block& columns, const Sums& sums) {
  for (int64_t j = 0; j < columns.count; j += kFewColumns<Arithmetic::kLanes>) {
    for (int64_t i = 0; i < rows.count; i += kFewRows) {
      with_constant<kFewRows>(rows.count - i, [&]<int kRows>(Constant<kRows>) {
        multiply_along<Format, Arithmetic, kRows>(rows, i, columns, j, sums);
      });
    }
  }
}

// Does as many whole tiles as fit from `lane` on, and returns where they end.
template <int kLanes, int kRows, int kVectors>
[[gnu::noinline]] int64_t multiply_lane_tiles(const Block& rows, int64_t first, const Block& vector,
                                              int64_t lane, int64_t lanes, const Sums& sums) {
  using Numbers = Vector<float, kLanes>;
  for (; lane + kVectors * kLanes <= lanes; lane += kVectors * kLanes) {
    const float* const weights = static_cast<const float*>(vector.data) + lane;
    const float* lines[kRows];
    Numbers totals[kRows][kVectors] = {};
    SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
      lines[i] = static_cast<const float*>(rows.data) + rows.lines[first + i] + lane;
    }
    for (int64_t k = 0; k < rows.depth; ++k) {
      SYSTOLE_UNROLLED for (int j = 0; j < kVectors; ++j) {
        const auto weight = load<Numbers>(weights + vector.steps[k] + j * kLanes);
        SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
          totals[i][j] += load<Numbers>(lines[i] + rows.steps[k] + j * kLanes) * weight;
        }
      }
    }
    SYSTOLE_UNROLLED for (int i = 0; i < kRows; ++i) {
      float* const out = static_cast<float*>(sums.data) + sums.rows[first + i] + lane;
      SYSTOLE_UNROLLED for (int j = 0; j < kVectors; ++j) {
        put(out + j * kLanes, totals[i][j], sums.accumulates);
      }
    }
  }
  return lane;
}

template <int kLanes>
void multiply_lanes(const Block& rows, const Block& vector, int64_t lanes, const Sums& sums) {
  for (int64_t i = 0; i < rows.count; i += kTileRows) {
    with_constant<kTileRows>(rows.count - i, [&]<int kRows>(Constant<kRows>) {
      int64_t lane = multiply_lane_tiles<kLanes, kRows, 2>(rows, i, vector, 0, lanes, sums);
      if (lane == lanes) return;
      lane = multiply_lane_tiles<kLanes, kRows, 1>(rows, i, vector, lane, lanes, sums);
      lane = multiply_lane_tiles<4, kRows, 1>(rows, i, vector, lane, lanes, sums);
      multiply_lane_tiles<1, kRows, 1>(rows, i, vector, lane, lanes, sums);
    });
  }
}

#undef SYSTOLE_UNROLLED

// A panel is `kVectors` wide.
template <class Format, class Arithmetic, int kVectors>
Routines routines_of() {
  constexpr int kLanes = Arithmetic::kLanes;
  Routines routines{Format::kDepth, ColumnPacker<Format, kLanes, kVectors * kLanes>::pack,
                    copy_rows<Format, kLanes>, interleave_rows<Format>,
                    multiply<Arithmetic, kVectors>};
  if constexpr (__is_same(typename Arithmetic::Number, float))
    routines.multiply_few = multiply_few<Format, Arithmetic>;
  return routines;
}

template <int kLanes, int kVectors>
Tiles float_tiles() {
  return {.panel_width = kVectors * kLanes,
          .float32 = routines_of<Float32, FloatArithmetic<kLanes>, kVectors>(),
          .bfloat16 = routines_of<WidenedBfloat16, FloatArithmetic<kLanes>, kVectors>(),
          .int8 = routines_of<ConvertedInt8, FloatArithmetic<kLanes>, kVectors>(),
          .float8 = routines_of<ConvertedFloat8, FloatArithmetic<kLanes>, kVectors>(),
          .multiply_lanes = multiply_lanes<kLanes>};
}

}  // namespace
}  // namespace systole::target::cpu

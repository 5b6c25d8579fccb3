#pragma once

#include <utility>

#include "target/cpu/kernels/tiles.h"

// For the files that are compiled for one instruction set. All that they use is private to each and
// none of it is the standard library's, or the linker might pick their copy for other callers.
namespace systole::target::cpu {
namespace {

template <class Element, int kLanes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias.
  typedef Element Type __attribute__((vector_size(kLanes * sizeof(Element))));
};
template <class Element, int kLanes>
using Vector = VectorOf<Element, kLanes>::Type;

template <class T>
[[gnu::always_inline]] inline T load(const void* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline void store(void* address, const T& value) {
  __builtin_memcpy(address, &value, sizeof value);
}

// The lanes of the first or second half of `a`, by turns with those of `b`.
template <int kHalf, class Lanes>
[[gnu::always_inline]] inline Lanes zipped(Lanes a, Lanes b) {
  constexpr int kLanes = sizeof a / sizeof a[0];
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, (kLane % 2 * kLanes + (kHalf * kLanes + kLane) / 2)...);
  }(std::make_integer_sequence<int, kLanes>());
}

// The four vectors of four become the columns of a square, whose rows are `pitch` apart.
template <class Four, class Element>
[[gnu::always_inline]] inline void store_transposed(Four a, Four b, Four c, Four d, Element* out,
                                                    int64_t pitch) {
  const Four ac_low = zipped<0>(a, c), bd_low = zipped<0>(b, d);
  const Four ac_high = zipped<1>(a, c), bd_high = zipped<1>(b, d);
  store(out, zipped<0>(ac_low, bd_low));
  store(out + pitch, zipped<1>(ac_low, bd_low));
  store(out + 2 * pitch, zipped<0>(ac_high, bd_high));
  store(out + 3 * pitch, zipped<1>(ac_high, bd_high));
}

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

template <int kNumber>
struct Constant {
  static constexpr int kValue = kNumber;
};

// Calls `body` with `count`, which is from 1 to `kMost`, as a constant.
template <int kMost, class Body>
[[gnu::always_inline]] inline void with_constant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(Constant<kMost>());
}

inline bool are_adjacent(const int64_t* offsets, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    if (offsets[i] != offsets[0] + i) return false;
  }
  return true;
}

// How elements become words. A word has `kDepth` of them, and the first is in its low bits.
struct Float32 {
  using Element = uint32_t;
  static constexpr int kDepth = 1, kShift = 0;
};
struct WidenedBfloat16 {
  using Element = uint16_t;
  static constexpr int kDepth = 1, kShift = 16;
};
// Each becomes a float.
struct ConvertedInt8 {
  using Element = int8_t;
  static constexpr int kDepth = 1;
};
// Of e4m3fn.
struct ConvertedFloat8 {
  using Element = int8_t;
  static constexpr int kDepth = 1;
};
struct Bfloat16Pairs {
  using Element = uint16_t;
  static constexpr int kDepth = 2;
};
// Each becomes an int16.
struct Int8Pairs {
  using Element = int8_t;
  static constexpr int kDepth = 2;
};

template <class Wide, int kLanes, class Narrow>
[[gnu::always_inline]] inline Vector<Wide, kLanes> load_widened(const Narrow* address) {
  const auto narrow = load<Vector<Narrow, kLanes>>(address);
#ifdef __AVX2__
  // GCC would convert each half apart.
  if constexpr (sizeof(Narrow) < sizeof(Wide) && kLanes * sizeof(Wide) >= 16) {
    const auto& memory = *reinterpret_cast<const Narrow(*)[kLanes]>(address);
    Vector<Wide, kLanes> wide;
    if constexpr (sizeof(Narrow) == 2) {
      asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(memory));
    } else if constexpr (sizeof(Wide) == 2) {
      asm("vpmovsxbw %1, %0" : "=v"(wide) : "m"(memory));
    } else {
      asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(memory));
    }
    return wide;
  }
#endif
  return __builtin_convertvector(narrow, Vector<Wide, kLanes>);
}

template <class Format, int kLanes>
[[gnu::always_inline]] inline Vector<Word, kLanes> as_floats(Vector<Word, kLanes> widened) {
  using Integers = Vector<int32_t, kLanes>;
  using Floats = Vector<float, kLanes>;
  using Words = Vector<Word, kLanes>;
  const auto integers = __builtin_bit_cast(Integers, widened);
  if constexpr (__is_same(Format, ConvertedFloat8)) {
    // No subnormal float may appear on the way, since XLA's threads flush those to zero.
    const Integers size = integers & 0x7F, normal = (size << 20) + ((127 - 7) << 23);
    const auto small =
        __builtin_bit_cast(Integers, __builtin_convertvector(size, Floats) * 0x1p-9F);
    const Integers bits = (size < 8 ? small : normal) | (size == 0x7F);
    return __builtin_bit_cast(Words, bits) | (widened & 0x80000000);
  } else if constexpr (__is_same(Format, ConvertedInt8)) {
    return __builtin_bit_cast(Words, __builtin_convertvector(integers, Floats));
  } else {
    return widened << Format::kShift;
  }
}

// Word `k` of the adjacent lines that start at `line`.
template <class Format, int kLanes>
[[gnu::always_inline]] inline Vector<Word, kLanes> words_across(const Block& block, int64_t line,
                                                                int64_t k) {
  const auto* data = static_cast<const Format::Element*>(block.data) + block.lines[line];
  const auto at = [&](int64_t step) {
    return load_widened<Word, kLanes>(data + block.steps[step]);
  };
  if constexpr (Format::kDepth == 1) {
    return as_floats<Format, kLanes>(at(k));
  } else {
    const auto low = at(2 * k) & 0xFFFF;
    return 2 * k + 1 < block.depth ? low | at(2 * k + 1) << 16 : low;
  }
}

// The words of one line from `k` on, if its steps are adjacent.
template <class Format, int kLanes>
[[gnu::always_inline]] inline Vector<Word, kLanes> words_along(const typename Format::Element* line,
                                                               int64_t k) {
  if constexpr (Format::kDepth == 1) {
    return as_floats<Format, kLanes>(load_widened<Word, kLanes>(line + k));
  } else {
    return __builtin_bit_cast(Vector<Word, kLanes>,
                              load_widened<uint16_t, 2 * kLanes>(line + 2 * k));
  }
}

template <class Format>
[[gnu::always_inline]] inline const Format::Element* start_of(const Block& block, int64_t line) {
  return static_cast<const Format::Element*>(block.data) + block.lines[line] + block.steps[0];
}

}  // namespace
}  // namespace systole::target::cpu

#ifdef __x86_64__

#include <immintrin.h>

#include "target/cpu/kernels/multiplying.h"

namespace systole::target::cpu {
namespace {

struct Int16Arithmetic : IntegerLanes<8> {
  static Numbers multiply_add(Words a, Words b, Numbers sum) {
    return sum + Numbers(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  }
};

}  // namespace

Tiles avx2_tiles() {
  Tiles tiles = float_tiles<8, 2>();
  tiles.int8_pairs = routines_of<Int8Pairs, Int16Arithmetic, 2>();
  return tiles;
}

}  // namespace systole::target::cpu

#endif

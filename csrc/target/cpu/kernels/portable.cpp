// The tiles for any processor, and the choice among them all.
#include "target/cpu/kernels/multiplying.h"

namespace systole::target::cpu {

#ifdef __x86_64__

Tiles portable_tiles() { return float_tiles<4, 2>(); }

const Tiles& host_tiles() {
  static const Tiles tiles = [] {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return portable_tiles();
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl"))
      return avx2_tiles();
    Tiles widest = avx512_tiles();
    // Intel's instruction for pairs is no faster than two for floats.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"))
      widest.bfloat16_pairs = avx512_bfloat16_pairs();
    // On Intel's, int8 is left to the plugin, which has their matrix unit.
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_is("amd"))
      widest.int8_pairs = avx512_int8_pairs();
    return widest;
  }();
  return tiles;
}

#else

// Arm has 32 registers.
Tiles portable_tiles() { return float_tiles<4, 4>(); }

const Tiles& host_tiles() {
  static const Tiles tiles = portable_tiles();
  return tiles;
}

#endif

}  // namespace systole::target::cpu

#ifdef __x86_64__

#include "target/cpu/kernels/multiplying.h"

namespace systole::target::cpu {
namespace {

struct Bfloat16Arithmetic : FloatArithmetic<16> {
  static Numbers multiply_add(Words a, Words b, Numbers sum) {
    // As an intrinsic it would need a flag, with which the compiler might use it elsewhere too.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

struct Int16Arithmetic : IntegerLanes<16> {
  static Numbers multiply_add(Words a, Words b, Numbers sum) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

}  // namespace

Tiles avx512_tiles() { return float_tiles<16, 4>(); }

Routines avx512_int8_pairs() { return routines_of<Int8Pairs, Int16Arithmetic, 4>(); }

Routines avx512_bfloat16_pairs() { return routines_of<Bfloat16Pairs, Bfloat16Arithmetic, 4>(); }

}  // namespace systole::target::cpu

#endif

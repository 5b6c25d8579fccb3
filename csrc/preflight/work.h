#pragma once

#include "preflight/dry_run.h"

namespace systole::preflight {

// Of the products, convolutions and collectives that a program's results need. A loop's body counts
// once.
struct Work {
  double flops = 0;
  // The FLOPs of bfloat16 that take as long.
  double as_bf16 = 0;
  // A function from JAX is only text, so its work is not counted.
  bool calls_jax = false;
  // What its collectives bring to this chip.
  int64_t collective_bytes = 0;
};

// Starts to listen, for `work_by_program`.
void count_work();
// Of the programs that have been launched.
std::map<ProgramId, Work> work_by_program();

}  // namespace systole::preflight

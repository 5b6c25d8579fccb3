#pragma once

#include <string>

#include "simulator/signal.h"

// The CPU plugin, which does the arithmetic. Its objects have the same C types as the simulator's,
// so each pointer to one is called `inner`.
namespace systole::simulator::cpu {

void load(const std::string& library);
const PJRT_Api& api();
// Takes `inner`, and throws it unless it is null.
void check(PJRT_Error* inner);
// Takes `inner`, waits for it, and throws its error.
void await(PJRT_Event* inner);

template <class Args>
Args call(PJRT_Error* (*function)(Args*), size_t size, Args args) {
  args.struct_size = size;
  check(function(&args));
  return args;
}

}  // namespace systole::simulator::cpu

#define CPU_CALL(name, ...)                                                     \
  ::systole::simulator::cpu::call(::systole::simulator::cpu::api().PJRT_##name, \
                                  PJRT_##name##_Args_STRUCT_SIZE, PJRT_##name##_Args{__VA_ARGS__})

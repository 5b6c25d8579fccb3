#pragma once

#include "pjrt/client.h"

// What the CPU plugin needs and PJRT has no option for.
namespace systole::target::cpu {

// Any other CPU plugin gets plain StableHLO, and is not tampered with.
bool is_cpu_plugin(const std::string& library);

pjrt::Client open(const std::string& library, const pjrt::Options& client_options);

// Makes the open plugin take its buffers from an Arena, by rewriting its table of imported
// functions. It allocates a program's results and scratch memory anew on each launch, and would
// spend a seventh of a training step on page faults. Throws if that table is not as expected, and
// leaves any other library alone.
void use_arena(const std::string& library);
// Of that arena, and of malloc.
void release_spare_memory();

}  // namespace systole::target::cpu

#pragma once

#include <atomic>
#include <tuple>
#include <vector>

#include "hlo/ir.h"

// Which of the user's lines made the large tensors that are alive, for memory_summary().
namespace systole::aten {

using hlo::SourceLine;

struct Origin {
  std::atomic<int64_t> bytes = 0, tensors = 0;
};

// That of a new allocation, which lives as long as the process. Call it with no lock held. Asking
// Python takes time, so it is null for a small one, and when large ones come very fast.
Origin* origin_for(int device, int64_t bytes);

// The lines that have tensors alive, with their bytes and their number.
std::vector<std::tuple<SourceLine, int64_t, int64_t>> origins_on(int device);

}  // namespace systole::aten

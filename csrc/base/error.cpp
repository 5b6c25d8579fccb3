#include "base/error.h"

#include <iomanip>

namespace systole {

void fail_with(const std::string& message) { throw Error(ErrorKind::runtime, message); }

std::string format_bytes(double bytes) {
  const char* unit = "bytes";
  for (const char* larger : {"KiB", "MiB", "GiB"}) {
    if (bytes < 1024) break;
    bytes /= 1024;
    unit = larger;
  }
  return concat(std::fixed, std::setprecision(2), bytes, " ", unit);
}

// Batch size finders know the error by its words: accelerate's by " out of memory.", and
// Lightning's by "CUDA" and "out of memory".
Error out_of_memory(const std::string& details) {
  return {ErrorKind::out_of_memory,
          concat("TPU out of memory. ", details,
                 " As when CUDA is out of memory, use a smaller batch or free some tensors. "
                 "torch.tpu.memory_summary() lists the largest.")};
}

}  // namespace systole

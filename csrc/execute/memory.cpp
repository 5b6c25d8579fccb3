#include "execute/memory.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"

namespace systole::execute {

void MemoryLedger::refuse(double bytes) const {
  throw Error(ErrorKind::out_of_memory,
              concat("TPU out of memory. Tried to allocate ", format_bytes(bytes),
                     ". The device allows ", format_bytes(static_cast<double>(limit())),
                     ", of which tensors take ", format_bytes(static_cast<double>(allocated())),
                     ". Free some tensors or use smaller ones."));
}

int64_t host_memory_bytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace systole::execute

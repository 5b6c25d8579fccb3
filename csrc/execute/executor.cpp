#include "execute/executor.h"

#include <unistd.h>

#include <fstream>

#include "observe/listener.h"

namespace systole::execute {
namespace {

// The RAM that this process may use.
int64_t host_memory_bytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

}  // namespace

int64_t Executor::capacity(PJRT_Device* device) const {
  const std::optional<pjrt::MemoryStats> stats = client.memory_stats(device);
  return stats ? stats->limit : host_memory_bytes();
}

void Executor::check_options(const pjrt::Options& options) const {
  client.compile("func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }",
                 options);
  notify(&observe::Listener::compiled, observe::Compiled{});
}

pjrt::Event Executor::launch(const compile::Program& program, const Tape& tape, PJRT_Device* device,
                             std::span<PJRT_Buffer* const> arguments,
                             std::span<PJRT_Buffer*> results, const Dims& kept) const {
  const int launch_id = tape.rendezvous() ? tape.rendezvous()->launch_id : 0;
  return program.executable.launch(device, arguments, results, launch_id, kept);
}

}  // namespace systole::execute

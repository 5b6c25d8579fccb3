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
  return client.memory_limit(device).value_or(host_memory_bytes());
}

void Executor::check_options(const pjrt::Options& options) const {
  client.compile("func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }",
                 options);
  notify(&observe::Listener::compiled, observe::Compiled{});
}

void Executor::compile(compile::ProgramPtr program, const Tape& tape, compile::Source source,
                       pjrt::Options options) {
  // With no peers, the program runs on this chip alone, with stand-ins for its collectives.
  if (tape.rendezvous() && tape.rendezvous()->replicas->absent) {
    source = compile::source_of(tape, program->scalars, tape.rendezvous()->stand_ins);
    options.erase(pjrt::kReplicaChips);
  }
  compiler_.start(std::move(program), std::move(source), std::move(options));
}

pjrt::Event Executor::launch(const compile::Program& program, const Tape& tape, PJRT_Device* device,
                             std::span<PJRT_Buffer* const> arguments,
                             std::span<PJRT_Buffer*> results, const Dims& kept) const {
  const int launch_id = tape.rendezvous() ? tape.rendezvous()->launch_id : 0;
  return program.executable.launch(device, arguments, results, launch_id, kept);
}

}  // namespace systole::execute

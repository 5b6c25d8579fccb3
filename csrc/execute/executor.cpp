#include "execute/executor.h"

#include "observe/listener.h"

namespace systole::execute {

int64_t Executor::capacity(PJRT_Device* device) const {
  const std::optional<pjrt::MemoryStats> stats = client.memory_stats(device);
  return stats ? stats->limit : host_memory_bytes();
}

void Executor::check_options(const pjrt::Options& options) const {
  client.compile("func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }",
                 options);
  notify(&observe::Listener::compiled, observe::Compiled{});
}

void Executor::compile(compile::ProgramPtr program, const Tape& /*tape*/, compile::Source source,
                       pjrt::Options options) {
  compiler_.start(std::move(program), std::move(source), std::move(options));
}

pjrt::Event Executor::launch(const compile::Program& program, const Tape& tape, PJRT_Device* device,
                             std::span<PJRT_Buffer* const> arguments,
                             std::span<PJRT_Buffer*> results, const Dims& kept) const {
  const int launch_id = tape.rendezvous() ? tape.rendezvous()->launch_id : 0;
  return program.executable.launch(device, arguments, results, launch_id, kept);
}

}  // namespace systole::execute

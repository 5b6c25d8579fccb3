// Compiling, storing and loading programs.
#include <sstream>

#include "base/error.h"
#include "simulator/calls.h"
#include "simulator/control.h"

namespace systole::simulator {
namespace {

// `make` returns the CPU plugin's executable.
template <class Make>
PJRT_LoadedExecutable* build(const std::shared_ptr<Program>& program, const Make& make) {
  const control::Compiling compiling;
  const control::Delay delay("compile");
  const Clock::time_point start = Clock::now();
  program->inner_loaded = make();
  program->inner =
      CPU_CALL(LoadedExecutable_GetExecutable, .loaded_executable = program->inner_loaded)
          .executable;
  program->scratch_bytes =
      CPU_CALL(Executable_GetCompiledMemoryStats, .executable = program->inner).temp_size_in_bytes;
  delay.sit_out(start);
  return new PJRT_LoadedExecutable{{program}};
}

// What a program depends on of its slice.
std::string wiring_of(const PJRT_Client& client, const Dims& chips) {
  std::string wiring = "grid";
  for (int64_t side : chips.empty() ? Dims() : client.grid) wiring += concat('-', side);
  return wiring;
}

}  // namespace

Program::Program(PJRT_Client& client, std::string_view declaration, int64_t code_bytes)
    : client(client), declaration(declaration), signature(declaration), code_bytes(code_bytes) {}

Program::~Program() {
  status_of([&] {
    if (inner != nullptr) CPU_CALL(Executable_Destroy, .executable = inner);
    if (inner_loaded != nullptr) CPU_CALL(LoadedExecutable_Destroy, .executable = inner_loaded);
  });
}

void compile(PJRT_Client_Compile_Args& args) {
  PJRT_Client& client = *args.client;
  const std::string_view text(args.program->code, args.program->code_size);
  const std::string_view own(args.compile_options, args.compile_options_size);
  if (client.is_tpu) require_fit_for_tpu(text, own);
  // In a protocol buffer, a field's last value counts. This one is "the arguments are no tuple".
  const std::string options = concat(client.default_options, own, '\x10', '\0');
  // The length of its text stands for the size of its code.
  const auto program = std::make_shared<Program>(client, main_declaration(text), std::ssize(text));
  program->chips = assigned_chips(own);
  program->digest = std::hash<std::string>()(concat(text, own));
  args.executable = build(program, [&] {
    return CPU_CALL(Client_Compile, .client = client.inner, .program = args.program,
                    .compile_options = options.data(), .compile_options_size = options.size())
        .executable;
  });
}

void serialize(PJRT_Executable_Serialize_Args& args) {
  const Program& program = *args.executable->program;
  const auto inner = CPU_CALL(Executable_Serialize, .executable = program.inner);
  std::string chips;
  for (int64_t chip : program.chips) chips += concat(' ', chip);
  args.serialized_executable = new PJRT_SerializedExecutable{
      concat(wiring_of(program.client, program.chips), ' ', program.digest, ' ',
             program.chips.size(), chips, ' ', program.code_bytes, ' ', program.declaration, '\n',
             std::string_view(inner.serialized_bytes, inner.serialized_bytes_size))};
  inner.serialized_executable_deleter(inner.serialized_executable);
  args.serialized_bytes = args.serialized_executable->bytes.data();
  args.serialized_bytes_size = args.serialized_executable->bytes.size();
  args.serialized_executable_deleter = [](PJRT_SerializedExecutable* own) { delete own; };
}

void deserialize(PJRT_Executable_DeserializeAndLoad_Args& args) {
  std::string_view bytes(args.serialized_executable, args.serialized_executable_size);
  const size_t line_end = bytes.find('\n');
  std::istringstream line{std::string(bytes.substr(0, line_end))};
  std::string wiring, declaration;
  uint64_t digest = 0;
  size_t count = 0;
  line >> wiring >> digest >> count;
  Dims chips;
  for (int64_t chip = 0; chips.size() < count && line >> chip;) chips.push_back(chip);
  int64_t code_bytes = 0;
  line >> code_bytes >> std::ws;
  require(line_end != std::string_view::npos && std::getline(line, declaration),
          "these bytes are no program of the simulator's");
  require(wiring == wiring_of(*args.client, chips), "the program is for another slice");
  bytes.remove_prefix(line_end + 1);
  const auto program = std::make_shared<Program>(*args.client, declaration, code_bytes);
  program->chips = chips;
  program->digest = digest;
  args.loaded_executable = build(program, [&] {
    return CPU_CALL(Executable_DeserializeAndLoad, .client = args.client->inner,
                    .serialized_executable = bytes.data(),
                    .serialized_executable_size = bytes.size())
        .loaded_executable;
  });
}

void compiled_memory_stats(PJRT_Executable_GetCompiledMemoryStats_Args& args) {
  const Program& program = *args.executable->program;
  const Signature& signature = program.signature;
  const auto bytes = [&](const Type& type) {
    return program.client.is_tpu ? tiled_bytes(type) : type.bytes();
  };
  args.generated_code_size_in_bytes = program.client.is_tpu ? program.code_bytes : 0;
  args.temp_size_in_bytes = program.scratch_bytes;
  args.argument_size_in_bytes = args.output_size_in_bytes = args.alias_size_in_bytes = 0;
  for (const Type& type : signature.parameters) args.argument_size_in_bytes += bytes(type);
  for (size_t i = 0; i < signature.results.size(); ++i) {
    args.output_size_in_bytes += bytes(signature.results[i]);
    if (signature.donors[i]) args.alias_size_in_bytes += bytes(signature.results[i]);
  }
}

}  // namespace systole::simulator

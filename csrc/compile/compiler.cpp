#include "compile/compiler.h"

#include <malloc.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "observe/metrics.h"
#include "observe/timeline.h"
#include "preflight/rehearsal.h"

namespace systole::graph {
namespace {

// The CPU plugin compiles for this host's instruction set, and a home folder may be shared.
std::string processor_features() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("flags") || line.starts_with("Features")) return line;
  }
  return "";
}

std::string flags() {
  std::string text;
  for (const char* name : {"XLA_FLAGS", "LIBTPU_INIT_ARGS"}) {
    const char* value = std::getenv(name);
    text += concat(name, '=', value != nullptr ? value : "", '\n');
    // XLA also takes the name of a file with the flags.
    if (std::error_code ignored;
        value != nullptr && std::filesystem::is_regular_file(value, ignored))
      text += concat(std::ifstream(value).rdbuf());
  }
  return text;
}

std::string identity_of(const pjrt::Client& client, const std::string& library) {
  const std::string kind = client.devices().empty() ? "" : client.kind(client.devices()[0]);
  if (client.platform() == "tpu") return tpu_identity(library, kind);
  struct stat file{};
  stat(library.c_str(), &file);
  return concat(library, '\n', file.st_size, ' ', file.st_mtim.tv_sec, ' ', file.st_mtim.tv_nsec,
                '\n', client.platform(), ' ', client.version(), '\n', kind, '\n', flags(),
                client.platform() == "cpu" ? processor_features() : "", '\n');
}

}  // namespace

// Reading all of libtpu would take a second. Its start holds the linker's build ID.
std::string library_digest(const std::string& library) {
  std::string start(1 << 20, '\0');
  std::ifstream(library, std::ios::binary).read(start.data(), std::ssize(start));
  std::error_code ignored;
  return concat(std::filesystem::file_size(library, ignored), '-', std::hex,
                std::hash<std::string>()(start));
}

std::string tpu_identity(const std::string& library, const std::string& kind) {
  return concat("libtpu ", library_digest(library), '\n', kind, '\n', flags());
}

std::string cache_key(const std::string& identity, const std::string& text,
                      const pjrt::Options& options) {
  const std::string settings = pjrt::compile_options(options);
  return concat(identity, settings.size(), ' ', settings, text);
}

Compiler::Compiler(const pjrt::Client& client, const std::string& library,
                   const std::string& cache_folder, int64_t cache_limit)
    : client_(client), disk_(cache_folder, cache_limit), identity_(identity_of(client, library)) {}

void Compiler::start(ProgramPtr program, hlo::library::ModuleText text, pjrt::Options options) {
  const std::lock_guard lock(mutex_);
  if (!dump_directory_.empty()) {
    std::ofstream(concat(dump_directory_, "/program-", getpid(), "-", program->number, ".mlir"))
        << text.with_definitions();
  }
  if (Rehearsal* rehearsal = Rehearsal::current()) {
    rehearsal->note_program(program->number, text.with_definitions(), options);
    if (Rehearsal::shapes_only()) return program->compiled.set();
    options = rehearsal->setup.local_options;
  }
  std::erase_if(running_, [](const ProgramPtr& other) { return other->compiled.is_set(); });
  running_.push_back(program);
  const timeline::Span span(program->number);
  span.started();
  std::thread([this, span, program = std::move(program), text = std::move(text),
               options = std::move(options)] {
    const auto start = std::chrono::steady_clock::now();
    bool from_disk = false;
    try {
      from_disk = build(*program, text, options);
      program->footprint = program->executable.executable().footprint();
    } catch (const Error& error) {
      // Not every plugin reports a footprint.
      if (!program->executable) program->error = error;
    } catch (const std::exception& error) {
      program->error = Error(ErrorKind::runtime, error.what());
    }
    span.finish(from_disk);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    metrics().log({program->number, from_disk, time.count()});
    // What a long compile or evicted programs freed lies in other threads' arenas, where it would
    // stay resident.
    if (time.count() > 0.25 || program->number % 128 == 0) malloc_trim(0);
    program->compiled.set();
  }).detach();
}

bool Compiler::build(Program& program, const hlo::library::ModuleText& text,
                     const pjrt::Options& options) {
  const std::string key =
      disk_.usable() ? cache_key(identity_, text.with_definitions(), options) : "";
  // Nobody writes an entry in place, so the claim is only needed after a miss.
  if (load(program, key)) return true;
  const DiskCache::Claim claim(disk_, key);
  if (load(program, key)) return true;
  program.executable = client_.compile(
      client_.platform() == "tpu" ? text.with_definitions() : text.with_stand_ins(), options);
  try {
    if (disk_.usable()) disk_.store(key, program.executable.executable().serialize());
  } catch (const Error& error) {
    disk_.warn(concat("cannot keep a program of this plugin (", error.what(), ")"));
  }
  return false;
}

bool Compiler::load(Program& program, const std::string& key) {
  const std::optional<std::string> bytes = disk_.load(key);
  try {
    if (bytes) program.executable = client_.deserialize(*bytes);
  } catch (const Error& error) {
    disk_.warn(concat("has an entry that the plugin refuses (", error.what(), ")"));
  }
  return static_cast<bool>(program.executable);
}

void Compiler::wait() {
  std::unique_lock lock(mutex_);
  const std::vector<ProgramPtr> programs = running_;
  lock.unlock();
  for (const ProgramPtr& program : programs) program->compiled.wait();
}

bool Compiler::busy() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(running_,
                             [](const ProgramPtr& program) { return !program->compiled.is_set(); });
}

void Compiler::set_dump_directory(std::string path) {
  const std::lock_guard lock(mutex_);
  dump_directory_ = std::move(path);
}

}  // namespace systole::graph

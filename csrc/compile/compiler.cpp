#include "compile/compiler.h"

#include <malloc.h>

#include <algorithm>
#include <thread>

#include "observe/listener.h"

namespace systole::compile {

std::string cache_key(const std::string& identity, const std::string& text,
                      const pjrt::Options& options) {
  const std::string settings = pjrt::compile_options(options);
  return concat(identity, settings.size(), ' ', settings, text);
}

Compiler::Compiler(const pjrt::Client& client, const target::Target& runs_on,
                   const std::string& library, const std::string& cache_folder, int64_t cache_limit)
    : client_(client),
      runs_on_(runs_on),
      disk_(cache_folder, cache_limit),
      identity_(runs_on.cache_identity(client, library)) {}

void Compiler::start(ProgramPtr program, Source source, pjrt::Options options) {
  const std::lock_guard lock(mutex_);
  std::erase_if(running_, [](const ProgramPtr& other) { return other->compiled.is_set(); });
  running_.push_back(program);
  std::thread([this, program = std::move(program), source = std::move(source),
               options = std::move(options)] {
    const auto start = std::chrono::steady_clock::now();
    bool from_disk = false;
    try {
      from_disk = build(*program, source, options);
      program->footprint = program->executable.executable().footprint();
    } catch (const Error& error) {
      // Not every plugin reports a footprint.
      if (!program->executable) program->error = error;
    } catch (const std::exception& error) {
      program->error = Error(ErrorKind::runtime, error.what());
    }
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    notify(&observe::Listener::compiled, observe::Compiled{program->id, from_disk, time.count()});
    // What a long compile or evicted programs freed lies in other threads' arenas, where it would
    // stay resident.
    if (time.count() > 0.25 || program->id.value % 128 == 0) malloc_trim(0);
    program->compiled.set();
  }).detach();
}

bool Compiler::build(Program& program, const Source& source, const pjrt::Options& options) {
  const std::string key =
      disk_.usable() ? cache_key(identity_, source.with_definitions(), options) : "";
  // Nobody writes an entry in place, so the claim is only needed after a miss.
  if (load(program, key)) return true;
  const DiskCache::Claim claim(disk_, key);
  if (load(program, key)) return true;
  program.executable = client_.compile(
      runs_on_.facts.runs_mosaic ? source.with_definitions() : source.with_stand_ins(), options);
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

}  // namespace systole::compile

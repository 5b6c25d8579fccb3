#pragma once

#include "compile/disk_cache.h"
#include "compile/program.h"
#include "pjrt/client.h"

namespace systole::graph {

// Equal for copies of one build of a plugin.
std::string library_digest(const std::string& library);
// All but the text and the options that decides what libtpu makes for a kind of chip. It names
// nothing of this host, so that a program can be compiled on another.
std::string tpu_identity(const std::string& library, const std::string& kind);
std::string cache_key(const std::string& identity, const std::string& text,
                      const pjrt::Options& options);

// Turns StableHLO into executables, from the disk if it has them.
class Compiler {
 public:
  Compiler(const pjrt::Client& client, const std::string& library, const std::string& cache_folder,
           int64_t cache_limit);

  // Returns at once. The work is done on a thread, so that the caller can wait for
  // `program->compiled` without its locks, and be interrupted.
  void start(ProgramPtr program, hlo::library::ModuleText text, pjrt::Options options);
  void wait();
  bool busy();
  // Where to write each program's text; nowhere if empty.
  void set_dump_directory(std::string path);

 private:
  // Returns whether it came from the disk.
  bool build(Program& program, const hlo::library::ModuleText& text, const pjrt::Options& options);
  bool load(Program& program, const std::string& key);

  const pjrt::Client& client_;
  DiskCache disk_;
  // All but the text and the options that decides what XLA makes.
  const std::string identity_;
  std::mutex mutex_;
  std::string dump_directory_;
  std::vector<ProgramPtr> running_;
};

}  // namespace systole::graph

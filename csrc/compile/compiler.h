#pragma once

#include "compile/disk_cache.h"
#include "compile/program.h"
#include "target/target.h"

namespace systole::compile {

// Of a program in the disk cache. The identity is its target's.
std::string cache_key(const std::string& identity, const std::string& text,
                      const pjrt::Options& options);

// Turns StableHLO into executables, from the disk if it has them.
class Compiler {
 public:
  Compiler(const pjrt::Client& client, const target::Target& runs_on, const std::string& library,
           const std::string& cache_folder, int64_t cache_limit);

  // Returns at once. The work is done on a thread, so that the caller can wait for
  // `program->compiled` without its locks, and be interrupted.
  void start(ProgramPtr program, Source source, pjrt::Options options);
  void wait();
  bool busy();

 private:
  // Returns whether it came from the disk.
  bool build(Program& program, const Source& source, const pjrt::Options& options);
  bool load(Program& program, const std::string& key);

  const pjrt::Client& client_;
  const target::Target& runs_on_;
  DiskCache disk_;
  const std::string identity_;
  std::mutex mutex_;
  std::vector<ProgramPtr> running_;
};

}  // namespace systole::compile

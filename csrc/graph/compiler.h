#pragma once

#include "graph/disk_cache.h"
#include "graph/program.h"
#include "pjrt/client.h"

namespace systole::graph {

// Turns StableHLO into executables, from the disk if it has them.
class Compiler {
 public:
  Compiler(const pjrt::Client& client, const std::string& library, const std::string& cache_folder,
           int64_t cache_limit);

  // Returns at once. The work is done on a thread, so that the caller can wait for
  // `program->compiled` without its locks, and be interrupted.
  void start(ProgramPtr program, std::string text, pjrt::Options options);
  void wait();
  bool busy();
  // Where to write each program's text; nowhere if empty.
  void set_dump_directory(std::string path);

 private:
  // Returns whether it came from the disk.
  bool build(Program& program, const std::string& text, const pjrt::Options& options);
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

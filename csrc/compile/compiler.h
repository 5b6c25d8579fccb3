#pragma once

#include <deque>

#include "compile/disk_cache.h"
#include "compile/program.h"
#include "target/target.h"

namespace systole::compile {

// Of a program in the disk cache. The identity is its target's.
std::string cache_key(const std::string& identity, const std::string& text,
                      const pjrt::Options& options);

struct Order {
  ProgramPtr program;
  std::unique_ptr<const Tape> outline;
  // For a dry run: whether the text is all that it needs, and if not, the options for this plugin.
  bool only_prints = false;
  const pjrt::Options* local_options = nullptr;
};

// A pool of threads that print programs, and load them from the disk or compile them.
class Compiler {
 public:
  Compiler(const pjrt::Client& client, const target::Target& runs_on, const std::string& library,
           const std::string& cache_folder, int64_t cache_limit, int most_threads);

  // Returns at once, and sets `program->compiled` later.
  void start(Order order);
  // For the programs that have been started so far.
  void wait();
  bool busy();
  // Waits for those that are under way. The others stay until `resume` or the next `start`.
  void pause();
  void resume();
  // Of the code of all programs that are loaded, by the plugin's count.
  int64_t code_bytes() const { return *code_bytes_; }

 private:
  struct Task {
    Order order;
    // Set once it is printed.
    std::optional<Source> source = {};
    pjrt::Options options = {};
  };
  enum class Origin : uint8_t { disk, compiler, not_yet };

  void add_threads(const Lock& lock);
  void work();
  // Returns false if another process is compiling it, and other programs should go first.
  bool carry_out(Task& task);
  void print(Task& task) const;
  Origin build(const Task& task, bool waits);
  bool load(Program& program, const std::string& key);

  const pjrt::Client& client_;
  const target::Target& runs_on_;
  DiskCache disk_;
  const std::string identity_;
  const int most_threads_;
  const std::shared_ptr<std::atomic<int64_t>> code_bytes_ =
      std::make_shared<std::atomic<int64_t>>();

  std::mutex mutex_;
  std::deque<Task> tasks_;
  std::vector<ProgramPtr> unfinished_;
  // A thread ends when it finds no task, and the last one sets `idle_`.
  int threads_ = 0;
  SignalPtr idle_;
  bool is_paused_ = false;
};

}  // namespace systole::compile

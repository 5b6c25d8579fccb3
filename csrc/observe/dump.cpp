#include "observe/dump.h"

#include <unistd.h>

#include <fstream>

#include "observe/listener.h"

namespace systole::observe {
namespace {

struct Dump final : Listener {
  void compiling(ProgramId program, const hlo::library::ModuleText& text,
                 const pjrt::Options& /*options*/) override {
    const std::lock_guard lock(mutex);
    if (!folder.empty())
      std::ofstream(concat(folder, "/program-", getpid(), "-", program, ".mlir")) << text.located();
  }

  std::mutex mutex;
  std::string folder;
};

}  // namespace

void dump_programs_to(std::string folder) {
  static auto& dump = *new Dump;
  if (!folder.empty()) add_listener(dump);
  const std::lock_guard lock(dump.mutex);
  dump.folder = std::move(folder);
}

}  // namespace systole::observe

#pragma once

#include <optional>
#include <string>
#include <vector>

// What the CPU plugin needs and PJRT has no option for. Other plugins are left alone.
namespace systole::pjrt {

// While this lives, the environment holds the variables that the plugin reads as it starts.
// They are taken out again so that no other XLA, in this process or a child, sees them.
class CpuPluginEnvironment {
 public:
  explicit CpuPluginEnvironment(const std::string& library);
  ~CpuPluginEnvironment();
  CpuPluginEnvironment(const CpuPluginEnvironment&) = delete;
  CpuPluginEnvironment& operator=(const CpuPluginEnvironment&) = delete;

 private:
  std::vector<std::pair<const char*, std::optional<std::string>>> saved_;
};

// Makes the loaded plugin take its buffers from an Arena. It allocates a program's results and
// scratch memory anew on each launch, and would spend a seventh of a training step on page faults.
void tune_allocator(const std::string& library);

}  // namespace systole::pjrt

#pragma once

#include <string>
#include <vector>

#include "hlo/fragment.h"

// A PJRT plugin inside the test program, where the sanitizers can see its threads. It computes
// nothing: every result reads as zeros. Launches finish in order, on a thread of its own.
namespace fake_plugin {

// For `dlopen`, this names the program itself.
inline constexpr const char* kLibrary = "";

struct Behaviour {
  // Launches do not finish while this is set.
  bool holds_launches = false;
  // A program whose text has the first fails to compile, and one with the second fails as it runs.
  std::string refuses, crashes_on;
  // What each check of the next launches gives.
  int64_t check_result = systole::hlo::kPassed;
};

void behave(const Behaviour& behaviour);
// Also forgets what has been launched.
void reset();
// The text of each launch so far.
std::vector<std::string> launches();

}  // namespace fake_plugin

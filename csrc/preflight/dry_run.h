#pragma once

#include "execute/runtime.h"

// A dry run takes the usual path on this host, with programs that are meant for a chip that is not
// there. It keeps them, to be compiled for that chip, and notes what is in memory at each launch.
namespace systole::preflight {

using namespace trace;

// The callbacks run with no lock held.
struct DryRun {
  // Nothing is compiled or run, and arrays take no memory.
  bool shapes_only = false;
  // Of the absent chip.
  std::string kind;
  int64_t capacity = 0;
  // For the plugin that runs the programs here, which does not know the chip's options.
  pjrt::Options local_options;
  // Returns a number for the user's current line.
  std::function<int64_t()> locate;
  // Takes the op that made the array. Returns whether a placeholder is all ones, or all zeros.
  std::function<bool(const std::string& op, const std::string& type)> on_read;
  std::function<void(const std::string& op, const std::string& reason)> on_fallback;
};

// With shapes only, a host tensor of this size is not computed, and its memory stays untouched.
inline constexpr int64_t kLargeBytes = 1 << 20;

// It lasts until the process ends, and has to begin before the plugin is opened.
void begin(DryRun dry_run);

}  // namespace systole::preflight

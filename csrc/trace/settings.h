#pragma once

#include <map>
#include <optional>

#include "hlo/printer.h"
#include "pjrt/options.h"
#include "trace/ids.h"

namespace systole::target {
struct Target;
}

namespace systole::trace {

// How programs are made. Equal values are one object, which lives as long as the process.
struct CompileSettings {
  static const CompileSettings* of(const target::Target& lowered_for, const pjrt::Options& options);

  int64_t id;
  // What the programs are meant for. The plugin that runs them here may be of another kind.
  const target::Target& lowered_for;
  pjrt::Options options;
  // For the programs that Strict and Debug make of single ops.
  const CompileSettings* for_single_ops = this;
};

// The settings that all of a tape's ops share.
struct TapeSettings {
  const CompileSettings* compile = nullptr;
  bool dynamic_shapes = true;
  // Padding holds NaNs and extreme integers, so that any result that depended on it would show.
  bool check_padding = false;

  bool operator==(const TapeSettings&) const = default;
};

enum class Mode : uint8_t { debug, strict, fused };
enum class FallbackPolicy : uint8_t { warn, error, silent };

// All that the user can switch at run time. An op sees one such value from its start to its end.
struct Settings {
  const target::Target& lowered_for() const { return tape.compile->lowered_for; }

  Mode mode = Mode::fused;
  bool check_nan = true;
  FallbackPolicy fallback = FallbackPolicy::warn;
  // In place of PyTorch's float32 matmul precision.
  std::optional<hlo::Precision> precision;
  TapeSettings tape;
};

// Replaces all settings: those of the threads that are in a `with` block, and everyone else's.
void publish_settings(const Settings& for_all, std::map<ThreadId, Settings> by_thread = {});
// Brings the calling thread's context up to date with that thread's settings, and returns them.
const Settings& load_settings(ThreadId thread);

}  // namespace systole::trace

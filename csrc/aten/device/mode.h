#pragma once

#include "execute/device.h"
#include "lowering/core/context.h"

namespace systole::aten {

enum class Mode : uint8_t { debug, strict, fused };
enum class FallbackPolicy : uint8_t { warn, error, silent };

// What the user can switch at run time. It holds for all threads, backward's included.
struct Settings {
  std::atomic<Mode> mode = Mode::fused;
  std::atomic<bool> check_nan = true;
  std::atomic<FallbackPolicy> fallback = FallbackPolicy::warn;
  std::atomic<lowering::Target> target = lowering::Target::cpu;
  // In place of PyTorch's float32 matmul precision.
  std::atomic<std::optional<hlo::Precision>> precision;
};
extern Settings settings;

hlo::Precision matmul_precision();

// Spans one op of the user's, which may be made of others. The three modes differ only in what
// they do at its end.
class OpScope {
 public:
  OpScope();
  ~OpScope();
  OpScope(const OpScope&) = delete;
  OpScope& operator=(const OpScope&) = delete;

  // Call with no lock held, once the op is recorded.
  void finish(graph::Device& device) const;

 private:
  bool outermost_;
};

// The work that the thread has recorded so far may not fit either. That is settled before its next
// op, when the batch's tensors have gone, and raises nothing more.
void note_lack_of_memory(graph::Device& device);

// Launches what any device has recorded.
void flush_all(graph::Cut cut);

}  // namespace systole::aten

#include "target/common.h"

namespace systole::target {

const Target& cuda_target() {
  static const auto& target = *new Target([] {
    Target made = plain_target("cuda");
    made.jax_platforms = {"cuda", "gpu"};
    made.options["xla_gpu_enable_fast_min_max"] = false;
    return made;
  }());
  return target;
}

}  // namespace systole::target

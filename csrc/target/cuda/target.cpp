#include "target/target.h"

namespace systole::target {

Target make_cuda() {
  Target target = plain_target("cuda");
  target.jax_platforms = {"cuda", "gpu"};
  target.options["xla_gpu_enable_fast_min_max"] = false;
  return target;
}

}  // namespace systole::target

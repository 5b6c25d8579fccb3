"""Settings that have to be made before torch is imported."""

import importlib.util
import os

from _systole.variables import is_simulated

HAS_LIBTPU = bool(importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH"))
IS_SIMULATED = is_simulated()
# Tests compile thousands of programs and run each once.
CHEAP_COMPILES = (
    "xla_backend_optimization_level=0 xla_cpu_use_fusion_emitters=false "
    "xla_cpu_parallel_codegen_split_count=1"
)

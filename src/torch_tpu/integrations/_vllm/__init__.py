"""vLLM's platform plugin. vLLM schedules and supplies the model, and the serving core runs it."""

from ..._serving.engines import require_version

require_version("vllm", "0.32.0")

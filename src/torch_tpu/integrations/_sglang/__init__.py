"""SGLang's platform plugin. SGLang schedules on the host, and the serving core runs its model."""

from ..._serving.engines import require_version

require_version("sglang", "0.5.21")

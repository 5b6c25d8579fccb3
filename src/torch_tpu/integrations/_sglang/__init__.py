"""SGLang's platform plugin. SGLang schedules on the host, and the serving core runs its model."""

from ..._patches import on_request
from ..._serving.engines import require_version
from . import torchvision_stand_in

require_version("sglang", "0.5.21")
on_request.SGLANG_TORCHVISION.apply(torchvision_stand_in.install)

"""Decides whether `import torch` loads the device."""

import importlib
import warnings

from . import variables
from .chips import tpus_on_bus
from .name_clash import refuse_googles_package


def _other_accelerator() -> bool:
    import torch

    # Counting devices, unlike is_available(), leaves CUDA uninitialised and so safe to fork.
    return torch.cuda.device_count() > 0 or torch.xpu.device_count() > 0


def autoload() -> None:
    """The `torch.backends` entry point. An exception here would break `import torch`."""
    try:
        asked = variables.PLATFORM.read()
        if asked == "none" or (not asked and _other_accelerator() and not tpus_on_bus()):
            return
        refuse_googles_package()
        importlib.import_module("torch_tpu")
    except Exception as error:
        message = f'The "tpu" device is not available. {error}'
        with warnings.catch_warnings():
            # Under `-W error` the warning would be raised out of `import torch`.
            warnings.simplefilter("always")
            warnings.warn(message, stacklevel=1)

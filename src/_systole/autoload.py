"""Decides whether `import torch` loads the device."""

import functools
import importlib.metadata
import warnings

from . import variables
from .chips import tpus_on_bus


@functools.cache
def refuse_googles_package() -> None:
    try:
        importlib.metadata.distribution("torch_tpu")
    except importlib.metadata.PackageNotFoundError:
        return
    raise ImportError(
        "Google's torch_tpu and Systole (torch-systole) are both installed, and they share the "
        "import name torch_tpu. Run `pip uninstall torch_tpu torch-systole`, then install one."
    )


def warn_without_raising(message: str) -> None:
    """Under `-W error`, a plain warning would be raised out of the import that is under way."""
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.warn(message, stacklevel=2)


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
        warn_without_raising(f'The "tpu" device is not available. {error}')

"""Makes the device known to PyTorch. Nothing here opens the plugin."""

import atexit
import sys

import torch

from . import _C, _explain, _lines, _platform, _tpu
from ._distributed import groups
from ._jax import loading
from ._patches import table
from ._patches.patch import When


def register() -> None:
    torch.utils.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", _tpu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.set_autocast_dtype("tpu", torch.bfloat16)
    configure_platform()
    _C.observe(_explain.before_compile, _explain.after_cut, _explain.after_departure)
    _C.set_line_finder(_lines.line_of_op)
    _C.set_jax_lowerer(loading.lower)
    table.schedule(When.IMPORT)


def configure_platform() -> None:
    platform = _platform.from_environment()
    platform.on_open = _on_open
    _C.configure(platform)


def _on_open() -> None:
    """What only a program that uses the device should pay for."""
    atexit.register(_C.shut_down)
    # It runs first, so that a rank which has raised waits for no collective.
    atexit.register(groups.leave)
    table.schedule(When.FIRST_USE)
    if notice := _platform.notice():
        print(notice, file=sys.stderr)

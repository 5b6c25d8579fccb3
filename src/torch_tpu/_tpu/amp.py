"""`torch.tpu.amp`: `torch.amp` with the device filled in."""

import functools as _functools

import torch as _torch

__all__ = ["GradScaler", "autocast"]

GradScaler = _functools.partial(_torch.amp.GradScaler, "tpu")


def autocast(
    enabled: bool = True, dtype: _torch.dtype = _torch.bfloat16, cache_enabled: bool = True
) -> _torch.autocast:
    return _torch.autocast("tpu", dtype, enabled, cache_enabled)

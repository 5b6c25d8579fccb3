"""JAX functions in our programs. Importing this package does not import JAX."""

from __future__ import annotations

import functools
import importlib.metadata
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _C

# From arrays to arrays.
Function = Callable[..., Sequence[Any]]

# What `systole::jax` can call, by the name that it is given.
FUNCTIONS: dict[str, Function] = {}
# The ops that are nothing but such a call, so that a compiled graph can hold them.
OPS = {"systole::jax"}

# The lowering uses JAX's internals, which change between its releases.
_SERIES = "0.10."


def _problem() -> str | None:
    try:
        version = importlib.metadata.version("jax")
    except importlib.metadata.PackageNotFoundError:
        return "JAX, which is not installed"
    return None if version.startswith(_SERIES) else f"JAX {_SERIES}x, but {version} is installed"


@functools.cache
def load() -> None:
    """Imports JAX, and keeps it off the accelerator, which has one owner."""
    if problem := _problem():
        raise ImportError(f"jax_op needs {problem}. Run `pip install 'torch-systole[pallas]'`.")
    before = set(os.environ)
    flags = os.environ.get("LIBTPU_INIT_ARGS")
    import jax

    # The import sets libtpu up for JAX's own use, telemetry included.
    for name in set(os.environ) - before:
        del os.environ[name]
    if flags is not None:
        os.environ["LIBTPU_INIT_ARGS"] = flags
    jax.config.update("jax_platforms", "cpu")


@torch._disable_dynamo
def lower(request: _C.JaxRequest) -> _C.JaxFunction | None:
    """Answers `lowering::call_jax`."""
    function = FUNCTIONS.get(request.function)
    if function is None and _problem():
        return None
    load()
    from . import flash, lowering, paged

    if function is None:
        kernels: dict[str, Function] = dict(flash.KERNELS, paged_attention=paged.attention)
        if request.function not in kernels:
            return None
        function = functools.partial(kernels[request.function], *request.constants)
    return lowering.lower(function, request.operands, request.target)

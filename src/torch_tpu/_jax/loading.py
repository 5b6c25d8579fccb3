"""Imports JAX when it is first needed, and answers the runtime's requests for its functions."""

import functools
import importlib.metadata
import os
import sys
from typing import NoReturn

import torch

from _systole.chips import tpus_on_bus

from .. import _C, _settings
from .._patches import on_request
from . import FUNCTIONS, Function

# The lowering uses JAX's internals, which change between its releases.
_SERIES = ("0.10.", "0.11.")
_INSTALL = "Run `pip install 'jax>=0.10,<0.12'`."


def _problem() -> str | None:
    try:
        version = importlib.metadata.version("jax")
    except importlib.metadata.PackageNotFoundError:
        return "JAX, which is not installed"
    return None if version.startswith(_SERIES) else f"JAX 0.10 or 0.11, but {version} is installed"


def _no_tpu() -> NoReturn:
    raise RuntimeError("The PCI bus shows no TPU.")


@functools.cache
def load() -> None:
    """Imports JAX, and keeps it off the accelerator that we hold, which has one owner."""
    if problem := _problem():
        raise ImportError(f"jax_op needs {problem}. {_INSTALL}")
    before = set(os.environ)
    flags = os.environ.get("LIBTPU_INIT_ARGS")
    import jax
    from jax._src import xla_bridge

    held = _settings.current().lowered_for
    if held.shares_host and tpus_on_bus():
        return
    # A TPU that is absent is left out too, or libtpu would ask the cloud's metadata server for it.
    barred = {"tpu", *held.jax_platforms}
    if (asked := jax.config.values["jax_platforms"]) or not held.shares_host:
        others = [name for name in (asked or "cpu").split(",") if name not in barred]
        jax.config.update("jax_platforms", ",".join(others) or "cpu")
    elif not xla_bridge.backends_are_initialized():
        on_request.JAX_WITHOUT_TPU.apply(
            lambda: xla_bridge.register_backend_factory("tpu", _no_tpu, fail_quietly=True)
        )
    # The import sets libtpu up for JAX's own use, telemetry included.
    for name in set(os.environ) - before:
        del os.environ[name]
    if flags is not None:
        os.environ["LIBTPU_INIT_ARGS"] = flags


@functools.cache
def _report_slower_attention(problem: str) -> None:
    message = f"Attention runs as loops, since its faster kernel needs {problem}. {_INSTALL}"
    print(f"Systole: {message}", file=sys.stderr)


def has_kernels() -> bool:
    """If not, it says so once."""
    if problem := _problem():
        _report_slower_attention(problem)
    return problem is None


@torch._disable_dynamo
def lower(request: _C.JaxRequest) -> _C.JaxFunction | None:
    """Answers `lowering::call_jax`."""
    function: Function | None = FUNCTIONS.get(request.function)
    if function is None and not has_kernels():
        return None
    load()
    from . import flash, lowering, paged

    if function is None:
        kernels: dict[str, Function] = {
            "flash_forward": flash.forward,
            "flash_backward": flash.backward,
            "paged_attention": paged.attention,
        }
        if request.function not in kernels:
            return None
        function = functools.partial(kernels[request.function], *request.constants)
    return lowering.lower(function, request.operands, request.runs_mosaic)

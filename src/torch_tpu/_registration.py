"""Makes the device known to PyTorch. Nothing here opens the plugin."""

from __future__ import annotations

import atexit
import functools
import sys
from typing import Any

import torch

from . import _C, _byteswap, _explain, _jax, _platform, _printing, _recovery, _saving, _tpu
from ._compile import shapes
from ._patching import apart
from .integrations import _accelerate, _safetensors, _transformers


def register() -> None:
    torch.utils.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", _tpu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.set_autocast_dtype("tpu", torch.bfloat16)
    configure_platform()
    _C.observe(_explain.before_compile, _explain.after_cut)
    _C.set_jax_lowerer(_jax.lower)
    _recovery.install()
    _accelerate.install()
    _safetensors.install()
    with apart("torch.save"):
        _saving.guard_torch_save()
    with apart("torch.compile"):
        _take_tpu_graphs_from_inductor()
    with apart("fake tensors"):
        shapes.register()
    if torch.distributed.is_available():
        with apart("torch.distributed"):
            from ._distributed import groups

            groups.register()


def configure_platform() -> None:
    platform = _platform.from_environment()
    platform.on_open = _on_open
    _C.configure(platform)


def _on_open() -> None:
    """What only a program that uses the device should pay for."""
    atexit.register(_C.shut_down)
    if groups := sys.modules.get(f"{__package__}._distributed.groups"):
        # It runs first, so that a rank which has raised waits for no collective.
        atexit.register(groups.leave)
    _recovery.on_open()
    _byteswap.install()
    _printing.install()
    _transformers.install()
    _saving.guard_libraries()
    if notice := _platform.notice():
        print(notice, file=sys.stderr)


def _take_tpu_graphs_from_inductor() -> None:
    """Makes a plain `torch.compile` choose by device, without importing the compiler now."""
    wrapper = torch._TorchCompileInductorWrapper
    with_inductor = wrapper.__call__

    @functools.wraps(with_inductor)
    def by_device(self: Any, graph: torch.fx.GraphModule, inputs: list[Any], **kwargs: Any) -> Any:
        from ._compile import backend

        if backend.uses_tpu(graph):
            return backend.compile_graph(graph, inputs)
        return with_inductor(self, graph, inputs, **kwargs)

    wrapper.__call__ = by_device  # type: ignore[method-assign,assignment]

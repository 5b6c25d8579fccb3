"""Lets safetensors load onto "tpu", which is not on its fixed list of devices.

PEFT and accelerate hand it the current accelerator unasked, so without this, installing Systole
would stop even a CPU program from loading an adapter.
"""

from __future__ import annotations

import abc
import sys
from typing import Any

import torch

from .patch import Patch


class _Moved:
    """A file or a slice that was opened on the CPU, and whose tensors go to the device."""

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source, self._device = source, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> _Moved:
        self._source.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._source.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(self._device)

    def get_slice(self, name: str) -> _Moved:
        return _Moved(self._source.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}


def _replace_safe_open() -> None:
    native = sys.modules["safetensors"].safe_open

    class safe_open(abc.ABC):  # noqa: B024
        __doc__ = native.__doc__

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if framework in ("pt", "torch", "pytorch") and str(device).partition(":")[0] == "tpu":
                return _Moved(native(filename, framework, "cpu", **options), torch.device(device))
            return native(filename, framework, device, **options)

    safe_open.register(native)
    safe_open.register(_Moved)
    for name in ("safetensors", "safetensors.torch"):
        if getattr(module := sys.modules.get(name), "safe_open", None) is native:
            vars(module)["safe_open"] = safe_open


PATCHES = [
    Patch(
        "safetensors",
        "`safe_open` accepts the device, which PEFT and accelerate pass to it unasked",
        function=_replace_safe_open,
        needs=["safetensors:safe_open(filename, framework, device, ...)"],
        checked_with="safetensors 0.8",
    )
]

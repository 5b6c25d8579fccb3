"""Makes accelerate, and so transformers' Trainer, synchronise gradients on the tpu.

accelerate has no distributed type for this device. Under torchrun it would train a separate copy
of the model in each process, and say nothing.
"""

from __future__ import annotations

import functools
import importlib.abc
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

import torch

_MODULE = "accelerate.state"


def _is_launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


def _patch(module: Any) -> None:
    state, kinds = module.PartialState, module.DistributedType
    initialise, choose = state.__init__, getattr(state, "_prepare_backend", None)

    def choose_ours(self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        assert choose is not None
        backend, kind = choose(self, cpu, *args, **kwargs)
        if cpu or kind != kinds.NO or not _is_launched():
            return backend, kind
        if (self.device or self.default_device).type != "tpu":
            return backend, kind
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            raise NotImplementedError(
                "accelerate offers FSDP only on devices that it knows. On the tpu, leave it out "
                "to get DDP, or call torch.distributed.fsdp.fully_shard yourself."
            )
        if self.device is None:
            self.device = torch.device("tpu", int(os.environ.get("LOCAL_RANK", 0)))
            torch.accelerator.set_device_index(self.device)
        # Of its types, this one is plain DDP and assumes nothing of the device.
        return backend or "cpu:gloo,tpu:tpu_dist", kinds.MULTI_CPU

    @functools.wraps(initialise)
    def initialise_and_check(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if _is_launched() and self.num_processes == 1 and self.device.type == "tpu":
            state._reset_state()
            raise RuntimeError(
                "This version of accelerate would not synchronise gradients between the tpu "
                "processes. Install accelerate 1.16, or use DistributedDataParallel yourself."
            )

    if choose is not None:
        state._prepare_backend = choose_ours
    state.__init__ = initialise_and_check


class _AfterImport(importlib.abc.MetaPathFinder):
    """Importing accelerate takes seconds, so the patch waits until the program does."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != _MODULE:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(fullname, path, target) for f in others)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                if module.__name__ == _MODULE:
                    _patch(module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def install() -> None:
    if hasattr(sys.modules.get(_MODULE), "PartialState"):
        _patch(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _AfterImport())
